"""An autoencoder's own error, which no sample from its latents can beat."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from unet3d.evaluation.metrics.descriptors import tissue_classes
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.similarity import errors_by_tissue, psnr, ssim
from unet3d.evaluation.metrics.statistics import mean_of
from unet3d.structs import Geometry

_SHOWN = 3


@dataclass(frozen=True)
class Reconstruction:
    side: str  # Which scans were used: "held-out" if there are any, or else "training".
    geometry: Geometry
    psnr: Metric
    ssim: Metric
    absolute_error: dict[str, Metric]  # By tissue class, as the bias is.
    bias: dict[str, Metric]
    shown: list[np.ndarray]  # A few scans, each followed by its reconstruction.


def measure_reconstruction(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], side: str, geometry: Geometry
) -> Reconstruction:
    """`pairs` holds each scan and its reconstruction, in their unit."""
    names = tissue_classes(geometry.window, geometry.modality)[0]
    absolute: dict[str, list[float]] = {name: [] for name in names}
    signed: dict[str, list[float]] = {name: [] for name in names}
    psnrs, ssims, shown = list[float](), list[float](), list[np.ndarray]()
    for scan, rebuilt in pairs:
        if len(psnrs) < _SHOWN:
            shown += [scan, rebuilt]
        everywhere = np.ones(scan.shape, bool)
        psnrs.append(psnr(scan, rebuilt, geometry.window, everywhere))
        ssims.append(ssim(scan, rebuilt, geometry.window, everywhere))
        for name, errors in errors_by_tissue(scan, rebuilt, geometry, everywhere):
            absolute[name].append(np.abs(errors).mean())
            signed[name].append(errors.mean())
    return Reconstruction(
        side,
        geometry,
        Metric("PSNR (dB)", mean_of(psnrs), "high"),
        Metric("SSIM", mean_of(ssims), "high"),
        {name: Metric(name, mean_of(values)) for name, values in absolute.items() if values},
        {name: Metric(name, mean_of(values), 0.0) for name, values in signed.items() if values},
        shown,
    )
