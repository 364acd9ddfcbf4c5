"""Results against the true scans, by the metrics of SynthRAD (Huijben et al., 2024)."""

from dataclasses import dataclass, field

import numpy as np

from unet3d.evaluation.metrics.descriptors import tissue_classes
from unet3d.evaluation.metrics.metric import Best, Metric
from unet3d.evaluation.metrics.similarity import errors_by_tissue, psnr, ssim
from unet3d.evaluation.metrics.statistics import Estimate, mean_of
from unet3d.kinds.translation.baselines import Pair
from unet3d.structs import Geometry

_CT_RANGE = (-1024, 3000)
_SHOWN = 3


def errors_of(pair: Pair, result: np.ndarray, geometry: Geometry) -> dict[str, float]:
    """Return the MAE, PSNR and SSIM inside the body, and the MAE in each of its tissue classes."""
    limits = _CT_RANGE if geometry.modality.is_absolute else geometry.window
    result = result.astype(float).clip(*geometry.window)
    found = {
        "mae": float(np.abs(result - pair.scan)[pair.body].mean()),
        "psnr": psnr(pair.scan, result, limits, pair.body),
        "ssim": ssim(pair.scan, result, limits, pair.body),
    }
    for name, errors in errors_by_tissue(pair.scan, result, geometry, pair.body):
        found[name] = float(np.abs(errors).mean())
    return found


@dataclass
class PairedErrors:
    """The first method is the model's single sample, and the last is the baseline."""

    geometry: Geometry
    errors: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # By method and case.
    patients: list[str] = field(default_factory=list)
    shown: list[tuple[Pair, dict[str, np.ndarray]]] = field(default_factory=list)

    def add(self, pair: Pair, results: dict[str, np.ndarray]) -> None:
        for method, result in results.items():
            self.errors.setdefault(method, []).append(errors_of(pair, result, self.geometry))
        self.patients.append(pair.patient)
        if len(self.shown) < _SHOWN:
            self.shown.append((pair, results))

    def _by_patient(self, method: str, key: str) -> np.ndarray:
        """A patient's scans are averaged first, since they are not independent."""
        values: dict[str, list[float]] = {}
        for patient, errors in zip(self.patients, self.errors[method], strict=True):
            if key in errors:
                values.setdefault(patient, []).append(errors[key])
        return np.array([np.mean(each) for each in values.values()])

    def metrics(self, method: str) -> dict[str, Metric]:
        geometry = self.geometry
        kinds: dict[str, tuple[str, Best]] = {
            "mae": (f"MAE ({geometry.modality.unit})", "low"),
            "psnr": ("PSNR (dB)", "high"),
            "ssim": ("SSIM", "high"),
        }
        for tissue in tissue_classes(geometry.window, geometry.modality)[0]:
            kinds[tissue] = (f"MAE in {tissue}", "low")
        metrics = {}
        for key, (title, best) in kinds.items():
            if values := self._by_patient(method, key).tolist():
                metrics[key] = Metric(title, mean_of(values), best)
        return metrics

    def gain(self, method: str) -> Estimate:
        """Return by how many percent a method's MAE is below the baseline's."""
        mae, baseline = (self._by_patient(each, "mae") for each in (method, list(self.errors)[-1]))
        return mean_of((100 * (baseline - mae) / max(baseline.mean(), 1e-9)).tolist())
