"""Grow a scan's grid by whole voxels, so that inpainting can continue it beyond its sides."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import nibabel as nib
import numpy as np

from unet3d.data.geometry.grid import spacing_of
from unet3d.data.intensity import IntensityScale
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.steps import Step, with_first_channel
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import Volume

SIDES = ("inferior", "superior", "posterior", "anterior", "left", "right")
_OPPOSITE = dict(zip(SIDES[::2] + SIDES[1::2], SIDES[1::2] + SIDES[::2], strict=True))
_LONGEST_MM = 1000
_FADING_MM = 16


def margins_for(scan: Volume, extension: Mapping[str, float]) -> np.ndarray:
    """Return how many voxels to add, as (axis of the scan's array, before or after)."""
    margins, spacing = np.zeros((3, 2), int), spacing_of(scan.affine)
    towards = [code.lower() for code in nib.aff2axcodes(scan.affine)[::-1]]
    for side, length in extension.items():
        if side not in SIDES or not isinstance(length, Real) or not 0 < length <= _LONGEST_MM:
            raise InputError(
                f"Cannot extend {side!r} by {length!r}. Name a side ({', '.join(SIDES)}) and give "
                f"up to {_LONGEST_MM} mm."
            )
        opposite = _OPPOSITE[side]
        axis = next(at for at, code in enumerate(towards) if code in (side[0], opposite[0]))
        margins[axis, int(towards[axis] == side[0])] = np.ceil(length / spacing[axis] - 0.01)
    return margins


def _marked(scan: Volume, region: Volume) -> np.ndarray:
    """Return how far each marked voxel lies beyond the scan, as (voxel, axis, before or after)."""
    to_scan = np.linalg.inv(scan.affine) @ region.affine
    places = nib.affines.apply_affine(to_scan, np.argwhere(region.voxels[0].T))[:, ::-1]
    return np.ceil(np.stack([-places, places + 1 - scan.shape], axis=2) - 0.51).clip(0).astype(int)


def margins_around(scan: Volume, region: Volume) -> np.ndarray:
    """Return the margins that bring all that `region` marks, on any grid, into the scan."""
    return _marked(scan, region).max(axis=0, initial=0)


def lies_beside(scan: Volume, region: Volume) -> bool:
    """Whether the region begins just where the scan ends. One that is far off is another scan's."""
    return _marked(scan, region).max(axis=(1, 2), initial=0).min(initial=2) == 1


def extended(subject: object, scan: Volume, margins: np.ndarray) -> tuple[Volume, Volume]:
    """Return the scan with its margins added, and a mask of the new voxels.

    They repeat the scan's edge, so that a crop to the body takes them in.
    """
    require_holdable(f"{subject}, once extended,", (scan.shape + margins.sum(axis=1)).tolist())
    widths, affine = [(0, 0), *margins.tolist()], scan.affine.copy()
    affine[:3, 3] -= affine[:3, :3] @ margins[::-1, 0]
    added = np.pad(np.zeros(scan.voxels.shape, bool), widths, constant_values=True)
    return Volume(np.pad(scan.voxels, widths, mode="edge"), affine), Volume(added, affine)


@dataclass(frozen=True)
class Join(Step):
    """Make a sample meet its extended scan without a step in the values.

    The model's grid lacks the scan's finest detail, so that goes on for a while beyond its side.
    """

    scan: Volume  # With its margins, in HU or RU.
    margins: np.ndarray
    added: np.ndarray  # The new voxels that the model has drawn.
    scale: IntensityScale

    def undo(self, sample: Sample) -> Sample:
        made, scan, window = sample.voxels[:1], self.scan, self.scale.window
        sides = [*zip(self.margins.tolist(), scan.shape, spacing_of(scan.affine), strict=True)]
        known = (slice(None), *(slice(before, size - after) for (before, after), size, _ in sides))
        missed = scan.voxels[known].clip(*window).astype(np.float32) - made[known]
        missed = np.pad(missed, [(0, 0), *self.margins], "edge")
        for axis, ((before, after), size, spacing) in enumerate(sides):
            beyond = np.abs(np.arange(size) - np.arange(size).clip(before, size - after - 1))
            missed *= np.exp(-beyond * spacing / _FADING_MM).reshape(-1, *[1] * (2 - axis))
        joined = (made + self.added * missed).clip(*window)
        return with_first_channel(sample, self.scale.as_written(joined))
