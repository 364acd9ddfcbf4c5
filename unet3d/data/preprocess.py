"""One file to the volume that the model sees."""

from dataclasses import dataclass

import numpy as np

from unet3d.data.findings import UnusableError
from unet3d.data.grid import to_ras
from unet3d.data.nifti import read_nifti
from unet3d.data.resample import resample, target_affine
from unet3d.structs import Case, Shape, Spacing, Volume, Window


@dataclass(frozen=True)
class Preprocessing:
    """With `spacing`, scans are cropped and padded to `shape`; without it, resized."""

    shape: Shape
    window: Window
    spacing: Spacing | None = None


def preprocess(case: Case, settings: Preprocessing) -> Volume:
    scan = to_ras(read_nifti(case.image))
    if not np.isfinite(scan.voxels).all():
        raise UnusableError("not-finite", case.image, "holds NaN voxels", "Set them to -1000")
    affine = target_affine(scan, settings.shape, settings.spacing)
    return resample(scan, affine, settings.shape, settings.window)
