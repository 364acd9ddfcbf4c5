"""Metrics with jackknife replicates, by which runs on the same scans and noise are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unet3d.evaluation.metrics.descriptors import Descriptors, with_mean_texture
from unet3d.evaluation.metrics.feature_metrics import cubic_kernel, kernel_distance
from unet3d.evaluation.metrics.fidelity import FEWEST_SCANS, fidelity
from unet3d.evaluation.metrics.metric import Best, Metric
from unet3d.evaluation.metrics.score import VARIETY, scores
from unet3d.structs import Geometry

FEWEST = FEWEST_SCANS + 1  # Patients or samples, so that one can be left out.
_MOST_GROUPS = 16


@dataclass(frozen=True)
class Groups:
    """The groups of patients and of samples that the jackknife leaves out in turn."""

    patients: Sequence[str]  # Each scan's patient.
    samples: int = 0  # How many there are.

    def kept(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield masks over the scans and the samples: all of them, then all but each group."""
        patients = np.unique(self.patients, return_inverse=True)[1]
        count = min(patients.max() + 1, self.samples or _MOST_GROUPS, _MOST_GROUPS)
        for group in range(-1, count if count > 1 else 0):
            yield patients % count != group, np.arange(self.samples) % count != group

    def mean_of_scans(self, values: Sequence[float]) -> np.ndarray:
        """Return the replicates of a mean in which each patient counts once."""
        _, patients, counts = np.unique(self.patients, return_inverse=True, return_counts=True)
        weights = 1 / counts[patients]
        return np.array([np.average(values, weights=weights * scans) for scans, _ in self.kept()])

    def mean_of_samples(self, values: Sequence[float]) -> np.ndarray:
        return np.array([np.average(values, weights=samples) for _, samples in self.kept()])


def sample_metrics(
    real: Descriptors, synthetic: Descriptors, groups: Groups, geometry: Geometry
) -> dict[str, Metric]:
    kinds: dict[str, tuple[str, Best]] = {
        "score": ("Score (0 is best)", "low"),
        "distance": ("Distance from real scans", "low"),
        "variety": (VARIETY, 1.0),
    }
    rows = []
    for scans, samples in groups.kept():
        first = {key: values[scans] for key, values in real.items()}
        second = {key: values[samples] for key, values in synthetic.items()}
        row = scores(with_mean_texture(first), with_mean_texture(second))
        for key, metric in fidelity(first, second, geometry.window, geometry.modality.unit).items():
            row[key], kinds[key] = metric.estimate.value, (metric.title, metric.best)
        rows.append(row)
    return {
        key: Metric.of_replicates(title, np.array([row[key] for row in rows]), best)
        for key, (title, best) in kinds.items()
    }


def kid(real: Descriptors, synthetic: Descriptors, groups: Groups, family: str) -> Metric:
    """Return KID with its replicates. Each side holds (volume, row, feature) for each view."""
    kernel = cubic_kernel({view: np.concatenate([real[view], synthetic[view]]) for view in real})
    values = [
        kernel_distance(kernel, np.flatnonzero(scans), len(scans) + np.flatnonzero(samples))
        for scans, samples in groups.kept()
    ]
    return Metric.of_replicates(f"KID-{family}", np.array(values))
