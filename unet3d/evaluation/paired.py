"""Results against the true scans, by the metrics of SynthRAD (Huijben et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from unet3d.evaluation.baselines import Pair
from unet3d.evaluation.descriptors import tissue_classes
from unet3d.evaluation.report import FORMAT_VERSION, show, show_settings
from unet3d.evaluation.statistics import Estimate, mean_of
from unet3d.runtime.console import aligned
from unet3d.structs import Geometry

CAUTION = "A generated detail is not a finding: it can be invented, and a real one can be lost."
_CT_RANGE = (-1024, 3000)
_SSIM_SIDE = 7
_SHOWN = 3


def _ssim(scan: np.ndarray, result: np.ndarray, body: np.ndarray, span: float) -> float:
    """Of values from 0 to `span`. Outside the body, both count as 0."""
    from monai.metrics.regression import KernelType, compute_ssim_and_cs  # Slow to import.

    sides = [min(_SSIM_SIDE, size - 1 + size % 2) for size in scan.shape]
    made, true = (torch.from_numpy(each * body).float()[None, None] for each in (result, scan))
    local = compute_ssim_and_cs(made, true, 3, sides, [0] * 3, span, KernelType.UNIFORM)[0][0, 0]
    inner = body[tuple(slice(n // 2, -(n // 2) or None) for n in sides)]
    return float(local.numpy()[inner if inner.any() else ...].mean())


def errors_of(pair: Pair, result: np.ndarray, geometry: Geometry) -> dict[str, float]:
    """MAE, PSNR and SSIM inside the body, and the MAE in each tissue class that it holds."""
    low, high = _CT_RANGE if geometry.modality.is_absolute else geometry.window
    result = result.astype(float).clip(*geometry.window)
    error = np.abs(result - pair.scan)
    scan, result = (each.astype(float).clip(low, high) - low for each in (pair.scan, result))
    power = max(float(np.square(result - scan)[pair.body].mean()), 1e-12)
    found = {
        "mae": float(error[pair.body].mean()),
        "psnr": float(10 * np.log10((high - low) ** 2 / power)),
        "ssim": _ssim(scan, result, pair.body, high - low),
    }
    names, edges = tissue_classes(geometry.window, geometry.modality)
    tissues = np.digitize(pair.scan, edges)
    for index, name in enumerate(names):
        if (inside := pair.body & (tissues == index)).any():
            found[name] = float(error[inside].mean())
    return found


@dataclass
class PairedReport:
    """The first method is the model's single sample, and the last is the baseline."""

    source: str
    geometry: Geometry
    settings: Mapping[str, Any]
    errors: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # By method and case.
    patients: list[str] = field(default_factory=list)
    shown: list[tuple[Pair, dict[str, np.ndarray]]] = field(default_factory=list)

    def add(self, pair: Pair, results: dict[str, np.ndarray]) -> None:
        for method, result in results.items():
            self.errors.setdefault(method, []).append(errors_of(pair, result, self.geometry))
        self.patients.append(pair.patient)
        self.shown = [*self.shown, (pair, results)][:_SHOWN]

    def by_patient(self, method: str, metric: str) -> np.ndarray:
        """A patient's scans are averaged first, since they are not independent."""
        own: dict[str, list[float]] = {}
        for patient, errors in zip(self.patients, self.errors[method], strict=True):
            if metric in errors:
                own.setdefault(patient, []).append(errors[metric])
        return np.array([np.mean(values) for values in own.values()])

    def metrics(self, method: str) -> dict[str, Estimate]:
        names = [
            "mae",
            "psnr",
            "ssim",
            *tissue_classes(self.geometry.window, self.geometry.modality)[0],
        ]
        found = {name: self.by_patient(method, name) for name in names}
        return {name: mean_of(values.tolist()) for name, values in found.items() if len(values)}

    def gain(self, method: str) -> Estimate:
        """By how many percent its MAE is below the baseline's."""
        own, baseline = (self.by_patient(each, "mae") for each in (method, [*self.errors][-1]))
        return mean_of((100 * (baseline - own) / max(baseline.mean(), 1e-9)).tolist())

    def rows(self) -> list[list[str]]:
        unit, columns = self.geometry.modality.unit, [*map(self.metrics, self.errors)]
        titles = {"mae": f"MAE ({unit})", "psnr": "PSNR (dB)", "ssim": "SSIM"}
        return [["", *self.errors]] + [
            [titles.get(name, f"MAE in {name}"), *(show(column[name]) for column in columns)]
            for name in columns[0]
        ]

    def headlines(self) -> Sequence[str]:
        *methods, baseline = self.errors
        lines = [f"Inside the bodies of {len(set(self.patients))} held-out patients."]
        lines += [
            f"{method}: the MAE is lower than the baseline's by {show(self.gain(method))} percent."
            for method in methods
        ]
        return [*lines, f"Baseline: {baseline}.", CAUTION, show_settings(self.settings)]

    def as_json(self) -> dict[str, Any]:
        methods = {
            method: {name: asdict(each) for name, each in self.metrics(method).items()}
            | {"mae_gain_percent": asdict(self.gain(method))}
            for method in self.errors
        }
        return {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "settings": self.settings,
            "geometry": asdict(self.geometry),
            "counts": {"held_out": len(self.patients)},
            "paired": methods,
        }

    def __str__(self) -> str:
        return "\n".join([*aligned(self.rows()), *self.headlines()])
