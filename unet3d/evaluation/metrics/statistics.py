"""Estimates with 95% intervals. Volumes are resampled, never slices, which are not independent."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from unet3d.runtime.seeding import numpy_generator

_DRAWS = 400
_NEIGHBOURS = 3


def rounded(value: float) -> str:
    """Write three significant digits, with no exponent for ordinary sizes."""
    return f"{float(f'{value:.3g}'):g}"


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, draws: np.ndarray) -> "Estimate":
        low, high = np.nanpercentile(draws, (2.5, 97.5))
        return cls(float(value), float(min(low, value)), float(max(high, value)))

    def __str__(self) -> str:
        value, low, high = map(rounded, (self.value, self.low, self.high))
        # One scan gives no interval, and one of no width would look like certainty.
        return value if self.low == self.high else f"{value} ({low} to {high})"


def _resampled(count: int, size: int, purpose: str) -> np.ndarray:
    """Return each volume's share of bootstrap resamples of `size`, as (draw, volume)."""
    rng = numpy_generator("bootstrap", purpose)
    return rng.multinomial(size, np.full(count, 1 / count), _DRAWS) / size


def _resamples(real: int, synthetic: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Resample the real scans, the samples, and real scans that stand in for the samples."""
    return (
        _resampled(real, real, "real"),
        _resampled(synthetic, synthetic, "synthetic"),
        _resampled(real, synthetic, "floor"),
    )


def column_means(rows: np.ndarray) -> list[Estimate]:
    draws = _resampled(len(rows), len(rows), "mean") @ rows
    return list(map(Estimate.around, rows.mean(axis=0), draws.T))


def mean_of(values: list[float]) -> Estimate:
    return column_means(np.c_[values])[0]


def median_of(values: list[float], patients: list[str]) -> Estimate:
    """Each value has a patient, and the patients are resampled."""
    names, patient_of = np.unique(patients, return_inverse=True)
    counts = np.rint(len(names) * _resampled(len(names), len(names), "median")).astype(int)
    draws = [np.median(np.repeat(values, each[patient_of])) for each in counts]
    return Estimate.around(float(np.median(values)), np.array(draws))


def mean_distance(real: np.ndarray, synthetic: np.ndarray) -> tuple[Estimate, Estimate]:
    """Return the L1 distance between the mean rows, and its baseline."""
    first, second, stand_in = _resamples(len(real), len(synthetic))
    difference = synthetic.mean(axis=0) - real.mean(axis=0)
    value = float(np.abs(difference).sum())
    # By the triangle inequality. Percentiles of a distance would never reach down to zero.
    errors = np.abs(second @ synthetic - first @ real - difference).sum(axis=1)
    margin = float(np.percentile(errors, 95))
    baselines = np.abs((stand_in - first) @ real).sum(axis=1)
    baseline = Estimate.around(baselines.mean(), baselines)
    return Estimate(value, max(value - margin, 0), value + margin), baseline


def _pair_mean(pairs: np.ndarray, first: np.ndarray, second: np.ndarray, own: bool) -> np.ndarray:
    """Average over pairs in each draw. Within one set (`own`), no volume is paired with itself."""
    counted = 1 - np.eye(len(pairs)) if own else np.ones(pairs.shape)
    total, weight = (((first @ each) * second).sum(axis=-1) for each in (pairs * counted, counted))
    return total / np.where(weight > 0, weight, np.nan)


def cubic_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """KID's cubic kernel for each pair of volumes: the mean over their pairs of slices."""
    width = first.shape[-1]
    products = first.reshape(-1, width) @ second.reshape(-1, width).T / width + 1
    cubes = products * products * products
    return cubes.reshape(*first.shape[:2], *second.shape[:2]).mean(axis=(1, 3))


def kid(real: np.ndarray, synthetic: np.ndarray) -> tuple[Estimate, Estimate]:
    """Return KID and its baseline, from (volume, slice, feature). It is unbiased, so may be < 0."""
    # Scaling by the real scans alone would make them look closer to each other: a bias.
    pooled = np.concatenate([real, synthetic])
    mean, deviation = pooled.mean(axis=(0, 1)), pooled.std(axis=(0, 1))
    scale = deviation + 0.1 * deviation.mean() + 1e-9  # A feature may be constant.
    real, synthetic = (real - mean) / scale, (synthetic - mean) / scale
    among_real, among_synthetic = cubic_kernel(real, real), cubic_kernel(synthetic, synthetic)
    across = cubic_kernel(real, synthetic)

    def between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        within = _pair_mean(among_real, first, first, True)
        within = within + _pair_mean(among_synthetic, second, second, True)
        return within - 2 * _pair_mean(across, first, second, False)

    first, second, stand_in = _resamples(len(real), len(synthetic))
    value = float(between(np.ones(len(real)), np.ones(len(synthetic))))
    baselines = sum(_pair_mean(among_real, each, each, True) for each in (first, stand_in))
    baselines = baselines - 2 * _pair_mean(among_real, first, stand_in, True)
    return Estimate.around(value, between(first, second)), Estimate.around(0, baselines)


def coverage(real: np.ndarray, synthetic: np.ndarray) -> tuple[Estimate, Estimate]:
    """The share of real scans with a sample nearer than their third real neighbour.

    Each draw covers half of the real scans, with equally many samples and other real scans.
    """
    rng = numpy_generator("coverage")
    among_real, across = cdist(real, real), cdist(real, synthetic)
    size = min(len(real) // 2, len(synthetic))
    draws = np.empty((2, _DRAWS))
    for draw in draws.T:
        targets, others = rng.permutation(len(real))[: 2 * size].reshape(2, size)
        radii = np.sort(among_real[np.ix_(targets, targets)])[:, min(_NEIGHBOURS, size - 1)]
        samples = rng.permutation(len(synthetic))[:size]
        candidates = across[np.ix_(targets, samples)], among_real[np.ix_(targets, others)]
        draw[:] = [(each.min(axis=1) <= radii).mean() for each in candidates]
    return Estimate.around(draws[0].mean(), draws[0]), Estimate.around(draws[1].mean(), draws[1])


def similarity(rows: np.ndarray) -> Estimate:
    """The mean correlation between two different volumes."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    units = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-9)
    pairs, everyone = units @ units.T, np.ones(len(rows))
    draws = _resampled(len(rows), len(rows), "similarity")
    value = float(_pair_mean(pairs, everyone, everyone, True))
    return Estimate.around(value, _pair_mean(pairs, draws, draws, True))


def jackknife(values: np.ndarray) -> Estimate:
    """`values` holds a figure of all the data, and then of all but each of some equal groups."""
    whole, left_out = float(values[0]), values[1:]
    if (groups := len(left_out)) < 2:
        return Estimate(whole, whole, whole)
    margin = float(stats.t.ppf(0.975, groups - 1) * np.sqrt((groups - 1) * left_out.var()))
    return Estimate(whole, whole - margin, whole + margin)


def crossed_mean(table: np.ndarray) -> Estimate:
    """Return the mean of a (seed, patient) table, where both were drawn at random.

    The variances of the seeds' and of the patients' means add up, with Satterthwaite's degrees of
    freedom. What is left over in each cell counts in both, so the interval errs on the wide side.
    """
    counts, mean = np.array(table.shape), float(table.mean())
    variances = np.array([table.mean(axis=axis).var(ddof=1) for axis in (1, 0)]) / counts
    if not variances.any():
        return Estimate(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    margin = float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))
    return Estimate(mean, mean - margin, mean + margin)
