"""Estimates with 95% intervals. Volumes are resampled, never slices, which are not independent."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.spatial.distance import squareform

from unet3d.runtime.seeding import numpy_generator

_DRAWS = 400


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


def column_means(rows: np.ndarray) -> list[Estimate]:
    draws = _resampled(len(rows), len(rows), "mean") @ rows
    return list(map(Estimate.around, rows.mean(axis=0), draws.T))


def mean_of(values: list[float]) -> Estimate:
    return column_means(np.c_[values])[0]


def bootstrap(statistic: Callable[[np.ndarray], float], count: int, purpose: str) -> Estimate:
    """Return a statistic of `count` cases, which it is given as indices, with its interval."""
    cases, repeats = np.arange(count), np.rint(count * _resampled(count, count, purpose))
    draws = [statistic(cases.repeat(each)) for each in repeats.astype(int)]
    return Estimate.around(statistic(cases), np.array(draws))


def median_of(values: list[float], patients: list[str]) -> Estimate:
    """Return the median of the values, with an interval from resampling their patients."""
    own = [np.compress(np.array(patients) == name, values) for name in np.unique(patients)]
    return bootstrap(
        lambda chosen: np.median(np.concatenate([own[at] for at in chosen])), len(own), "median"
    )


def mean_distance(real: np.ndarray, synthetic: np.ndarray) -> tuple[Estimate, Estimate]:
    """Return the L1 distance between the mean rows, and the same with real scans on both sides."""
    first = _resampled(len(real), len(real), "real")
    second = _resampled(len(synthetic), len(synthetic), "synthetic")
    stand_in = _resampled(len(real), len(synthetic), "floor")
    difference = synthetic.mean(axis=0) - real.mean(axis=0)
    value = float(np.abs(difference).sum())
    # By the triangle inequality. Percentiles of a distance would never reach down to zero.
    errors = np.abs(second @ synthetic - first @ real - difference).sum(axis=1)
    margin = float(np.percentile(errors, 95))
    baselines = np.abs((stand_in - first) @ real).sum(axis=1)
    baseline = Estimate.around(baselines.mean(), baselines)
    return Estimate(value, max(value - margin, 0), value + margin), baseline


def jackknife(values: np.ndarray, confidence: float = 0.95) -> Estimate:
    """Return a figure with its interval, from its value on all data and then without each group."""
    whole, left_out = float(values[0]), values[1:]
    if (groups := len(left_out)) < 2:
        return Estimate(whole, whole, whole)
    deviation = np.sqrt((groups - 1) * left_out.var())
    margin = float(stats.t.ppf((1 + confidence) / 2, groups - 1) * deviation)
    return Estimate(whole, whole - margin, whole + margin)


def mean_over_pairs(distances: np.ndarray) -> Estimate:
    """Return the mean of `pdist`'s distances, with a jackknife that leaves each volume out."""
    own = squareform(distances).sum(axis=1)
    without_each = (distances.sum() - own) / (len(distances) - (len(own) - 1))
    return jackknife(np.r_[distances.mean(), without_each])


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
