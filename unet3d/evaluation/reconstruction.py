"""An autoencoder's own error, which no sample from its latents can beat."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from unet3d.evaluation.descriptors import tissue_classes
from unet3d.evaluation.scans import evenly
from unet3d.evaluation.statistics import Estimate, mean_of
from unet3d.structs import Geometry

_SSIM_SLICES, _SSIM_SIDE = 16, 7
_SHOWN = 3


@dataclass(frozen=True)
class Reconstruction:
    """`side` names the scans: held-out ones, if there are any."""

    side: str
    geometry: Geometry
    psnr: Estimate
    ssim: Estimate
    absolute_error: dict[str, Estimate]
    bias: dict[str, Estimate]
    pairs: list[tuple[np.ndarray, np.ndarray]]

    def as_json(self) -> dict[str, Any]:
        unit = self.geometry.modality.unit.lower()
        return {
            "scans": self.side,
            "psnr_db": asdict(self.psnr),
            "ssim": asdict(self.ssim),
            f"absolute_error_{unit}": {
                name: asdict(each) for name, each in self.absolute_error.items()
            },
            f"bias_{unit}": {name: asdict(each) for name, each in self.bias.items()},
        }

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {each.value:.0f}" for name, each in self.absolute_error.items())
        return (
            f"The autoencoder, on {self.side} scans: PSNR {self.psnr.value:.1f} dB, SSIM "
            f"{self.ssim.value:.3f}. Mean error in {self.geometry.modality.unit}: {errors}."
        )


def _ssim(original: np.ndarray, rebuilt: np.ndarray, geometry: Geometry) -> float:
    """Of axial slices, so that thin volumes have one too."""
    (low, high), chosen = geometry.window, evenly(len(original), _SSIM_SLICES)
    pair = (
        torch.from_numpy((each[chosen, None] - low) / (high - low)) for each in (rebuilt, original)
    )
    from monai.metrics import SSIMMetric  # Slow to import.

    return float(SSIMMetric(2, win_size=min(_SSIM_SIDE, *original.shape[1:]))(*pair).mean())


def measure_reconstruction(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], side: str, geometry: Geometry
) -> Reconstruction:
    """`pairs` holds each original and its reconstruction, in their unit."""
    shown: list[tuple[np.ndarray, np.ndarray]] = []
    psnr, ssim = [], []
    names, edges = tissue_classes(geometry.window, geometry.modality)
    errors: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for pair in pairs:
        shown = [*shown, pair][:_SHOWN]
        original, rebuilt = (each.astype(np.float32) for each in pair)
        error, tissues = rebuilt - original, np.digitize(original, edges)
        power = max(float(np.square(error).mean()), 1 / 12)  # No lower than rounding's.
        psnr.append(10 * np.log10((geometry.window[1] - geometry.window[0]) ** 2 / power))
        ssim.append(_ssim(original, rebuilt, geometry))
        for index, name in enumerate(names):
            if (inside := error[tissues == index]).size:
                errors[name].append((np.abs(inside).mean(), inside.mean()))
    absolute, bias = (
        {name: mean_of([each[part] for each in found]) for name, found in errors.items() if found}
        for part in (0, 1)
    )
    return Reconstruction(side, geometry, mean_of(psnr), mean_of(ssim), absolute, bias, shown)
