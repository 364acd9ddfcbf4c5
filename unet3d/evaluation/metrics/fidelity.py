"""Differences from real scans in the histogram, the tissues, the noise and the slice steps."""

from dataclasses import replace

import numpy as np

from unet3d.evaluation.metrics.descriptors import HISTOGRAM_BINS, Descriptors
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import mean_distance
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
    """Return the metrics that apply. One slice has no continuity, and one row no spectrum."""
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
            estimate, baseline = mean_distance(first[key], second[key])
            metrics[key] = Metric(title, estimate, "low", baseline, estimate.value > baseline.high)
    if missing_tissues(real, synthetic).any():
        metrics["tissues"] = replace(metrics["tissues"], beyond_baseline=True)
    return metrics
