"""One lesion, with enough of its scan around it to be measured and shown."""

from collections.abc import Sequence
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from scipy import ndimage

from unet3d.data.geometry.components import Spans, widened
from unet3d.data.geometry.grid import spacing_of
from unet3d.kinds.lesions.measures import reach_of, rim_for
from unet3d.structs import Volume

_VIEW_MM = 15


@dataclass(frozen=True)
class Crop:
    box: Spans  # In its RAS scan.
    volume: Volume  # The scan within the box.
    lesion: np.ndarray

    @classmethod
    def at(cls, scan: Volume, labels: np.ndarray, voxel: Sequence[int]) -> "Crop":
        """Cut out the connected lesion that holds this voxel."""
        parts, _ = ndimage.label(labels == labels[tuple(voxel)], np.ones((3, 3, 3)))
        number, spacing = parts[tuple(voxel)], spacing_of(scan.affine)
        margins = np.maximum(reach_of(rim_for(spacing)), np.divide(_VIEW_MM, spacing)).astype(int)
        box = widened(ndimage.find_objects(parts)[number - 1], margins.tolist(), labels.shape)
        return cls(box, Volume(scan.voxels[:, *box].copy(), scan.affine), parts[box] == number)

    @classmethod
    def at_point(cls, scan: Volume, labels: np.ndarray, mm: Sequence[float]) -> "Crop | None":
        """The same for a point in RAS millimetres. Return None if no lesion is there."""
        voxel = nib.affines.apply_affine(np.linalg.inv(scan.affine), mm).round().astype(int)[::-1]
        is_inside = ((voxel >= 0) & (voxel < labels.shape)).all()
        return cls.at(scan, labels, voxel) if is_inside and labels[tuple(voxel)] else None
