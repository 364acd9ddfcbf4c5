"""The score that ranks checkpoints, and its two parts: the distance and the variety."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

from unet3d.evaluation.metrics.descriptors import Descriptors
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import mean_over_pairs

VARIETY = "Variety (1 is as real scans)"


def energy_distance(real: np.ndarray, synthetic: np.ndarray) -> float:
    """Return the energy distance, in units of the mean distance between two real rows.

    Each term is a mean over pairs of different volumes, so it is unbiased at any count.
    """
    usual = pdist(real).mean()
    excess = 2 * cdist(real, synthetic).mean() - usual - pdist(synthetic).mean()
    return float(excess / max(usual, 1e-6))


def variety(real: np.ndarray, synthetic: np.ndarray) -> float:
    """Return how much two samples differ, over how much two real scans do. 1 is best."""
    return float(pdist(synthetic, "cityblock").mean() / max(pdist(real, "cityblock").mean(), 1e-6))


def variety_metric(real: np.ndarray, synthetic: np.ndarray) -> Metric:
    """Return `variety` with its interval. It is too low if that lies below the real scans' own."""
    among_real, among_samples = pdist(real, "cityblock"), pdist(synthetic, "cityblock")
    usual = max(among_real.mean(), 1e-6)
    estimate, baseline = mean_over_pairs(among_samples / usual), mean_over_pairs(among_real / usual)
    return Metric(VARIETY, estimate, 1.0, baseline, estimate.high < baseline.low)


def scores(real: Descriptors, synthetic: Descriptors) -> dict[str, float]:
    """Return the distance from real scans, the variety, and a `score` of which 0 is best.

    None of them depends on the number of samples.
    """
    spread = real["texture"].std(axis=0)
    scale = spread + 0.1 * spread.mean() + 1e-6  # A band of HU may be empty.
    texture = energy_distance(real["texture"] / scale, synthetic["texture"] / scale)
    distance = (texture + energy_distance(real["layout"], synthetic["layout"])) / 2
    found = {"distance": distance, "variety": variety(real["layout"], synthetic["layout"])}
    return {**found, "score": distance + max(1 - found["variety"], 0)}
