"""How realistic and how varied samples are, and the score that sums the two up."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist, pdist

from unet3d.evaluation.metrics import statistics
from unet3d.evaluation.metrics.descriptors import HISTOGRAM_BINS, Descriptors
from unet3d.evaluation.metrics.metric import Metric
from unet3d.structs import Window

FEWEST_SCANS = 4
MOST_SCANS = 256
_LEAST_TISSUE = 0.0005  # Of a scan's voxels. Less may be noise at the edge of another class.
_MISSING_BELOW = 0.25


def missing_tissues(real: Descriptors, synthetic: Descriptors) -> np.ndarray:
    """Return, for each tissue class, whether nine real scans in ten have far more than samples do.

    Bone is so small a part of a scan that a distance over all classes would not miss it.
    """
    usual = np.percentile(real["tissues"], 10, axis=0)
    return (usual > _LEAST_TISSUE) & (synthetic["tissues"].mean(axis=0) < _MISSING_BELOW * usual)


def fidelity(
    real: Descriptors, synthetic: Descriptors, window: Window, unit: str = "HU"
) -> dict[str, Metric]:
    """Volumes of one slice have no continuity, and those of one row no spectrum."""
    bin_width = (window[1] - window[0]) / HISTOGRAM_BINS
    titles = {
        "histogram": f"Histogram distance ({unit})",
        "tissues": "Voxels in another tissue class (%)",
        "spectrum": "Noise spectrum difference (dB)",
        "continuity": f"Difference in the step between slices ({unit})",
    }

    def in_units(described: Descriptors) -> Descriptors:
        return {
            "histogram": described["histogram"].cumsum(axis=1) * bin_width,
            "tissues": described["tissues"] * 100 / 2,
            "spectrum": described["spectrum"] / max(described["spectrum"].shape[1], 1),
            "continuity": described["continuity"],
        }

    first, second = in_units(real), in_units(synthetic)
    metrics = {}
    for key, title in titles.items():
        fewest_values = 2 if key == "tissues" else 1  # A narrow window may leave one class.
        if first[key].shape[1] >= fewest_values:
            estimate, baseline = statistics.mean_distance(first[key], second[key])
            metrics[key] = Metric(title, estimate, "low", baseline, estimate.value > baseline.high)
    if missing_tissues(real, synthetic).any():
        metrics["tissues"] = replace(metrics["tissues"], beyond_baseline=True)
    return metrics


def diversity(real: Descriptors, synthetic: Descriptors) -> dict[str, Metric]:
    alike, usual = map(statistics.similarity, (synthetic["layout"], real["layout"]))
    title, varies_less = "Correlation between volumes", alike.low > usual.high
    return {"similarity": Metric(title, alike, usual.value, usual, varies_less)}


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
