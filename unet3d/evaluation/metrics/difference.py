"""One test of whether samples differ from real scans, with a known rate of false alarms.

Each figure of a report has its own chance of a false alarm, and there are over a dozen. Here, the
energy distance of each aspect is ranked among those of shuffled sides, and the best rank of any
aspect among the shuffles' own best ranks (Westfall and Young, 1993). That is exact at any count.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import linalg, stats
from scipy.spatial.distance import pdist, squareform

from unet3d.evaluation.metrics.descriptors import Descriptors
from unet3d.runtime.seeding import numpy_generator

FALSE_ALARMS = 0.01  # How often, at most, scans from the real scans' own source are told apart.
_SHUFFLES = 3999
_RIDGE = 0.1

Aspects = Mapping[str, np.ndarray]  # By name in words: a row for each real scan, then each sample.


def _whitened_means(texture: np.ndarray) -> np.ndarray:
    """Return each volume's mean features, with each direction weighed as the classifier does."""
    flat = texture.reshape(-1, texture.shape[-1])
    scale = flat.std(axis=0) + 1e-6
    covariance = np.cov(flat / scale, rowvar=False) + _RIDGE * np.eye(flat.shape[1])
    means = texture.mean(axis=1) / scale
    return linalg.solve_triangular(np.linalg.cholesky(covariance), means.T, lower=True).T


def plain_aspects(real: Descriptors, synthetic: Descriptors) -> Aspects:
    both = {key: np.concatenate([real[key], synthetic[key]]) for key in real}
    return {
        "fine texture": _whitened_means(both["texture"]),
        "noise": both["spectrum"],
        "steps between slices": both["continuity"],
        "histogram": both["histogram"].cumsum(axis=1),
        "shares of tissues": np.sqrt(both["tissues"]),  # Or else bone would count for nothing.
        "coarse anatomy": both["layout"],
    }


def network_aspects(real: Descriptors, synthetic: Descriptors) -> Aspects:
    means = [np.concatenate([real[view], synthetic[view]]).mean(axis=1) for view in real]
    return {"look to a pretrained network": np.hstack(means)}


def _differing(aspects: Aspects, real_count: int, rate: float) -> list[str]:
    count = len(next(iter(aspects.values())))
    weights = np.where(np.arange(count) < real_count, 1 / real_count, -1 / (count - real_count))
    shuffled = numpy_generator("difference").permuted(np.tile(weights, (_SHUFFLES, 1)), axis=1)
    sides, ranks = np.vstack([weights, shuffled]), {}
    for name, rows in aspects.items():
        if (distances := squareform(pdist(rows))).any():
            # The energy distance, negated. Rounding must not break a tie between equal splits.
            nearness = (sides @ (distances / distances.max()) * sides).sum(axis=1).round(10)
            ranks[name] = stats.rankdata(nearness, "max")
    best = np.min([*ranks.values()], axis=0) if ranks else np.empty(0)
    return [name for name, own in ranks.items() if np.mean(best <= own[0]) <= rate]


def differences(tests: Sequence[tuple[Aspects, int]]) -> list[str]:
    """Name the aspects in which the sides differ. Each test has its count of real scans.

    The tests may be on other volumes each, so they share the rate of false alarms equally.
    """
    rate = FALSE_ALARMS / len(tests)
    return [name for aspects, count in tests for name in _differing(aspects, count, rate)]
