"""Compare inserted lesions with real ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unet3d.data.geometry.components import edge_of
from unet3d.data.geometry.grid import voxel_sides
from unet3d.evaluation.metrics.classifier import TwoSampleTest, two_sample_test
from unet3d.evaluation.metrics.descriptors import PATCH, PATCHES, ct_like, patch_features
from unet3d.kinds.lesions.crops import Crop
from unet3d.kinds.lesions.measures import Measures, measure, rim_for
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Geometry, Volume


@dataclass(frozen=True)
class JudgedLesion:
    name: str
    patient: str  # Whose scan it lies in.
    crop: Crop
    measures: Measures
    texture: np.ndarray  # (patch, feature)

    @classmethod
    def of(cls, name: str, patient: str, crop: Crop, geometry: Geometry) -> "JudgedLesion | None":
        """Return None for a lesion that has no surroundings."""
        values, spacing = (
            crop.volume.voxels[0].clip(*geometry.window),
            voxel_sides(crop.volume.affine),
        )
        measures = measure(values, crop.lesion, spacing, rim_for(spacing), geometry.modality)
        if measures is None:
            return None
        hounsfield, window = ct_like(values.astype(np.float32), geometry.window, geometry.modality)
        texture = patch_features(_patches_across_edge(hounsfield, crop.lesion), window)
        clipped = Crop(crop.box, Volume(values[None], crop.volume.affine), crop.lesion)
        return cls(name, patient, clipped, measures, texture)


def _patches_across_edge(values: np.ndarray, lesion: np.ndarray) -> torch.Tensor:
    """Centred on the edge, patches hold about as much of a small lesion as of a large one."""
    padded = np.pad(values, [(side // 2, side // 2) for side in PATCH], mode="reflect")
    corners = numpy_generator("lesion patches").choice(np.argwhere(edge_of(lesion)), PATCHES)
    views = np.lib.stride_tricks.sliding_window_view(padded, PATCH)
    return torch.from_numpy(views[tuple(corners.T)])[:, None]


def classifier_test(
    real: Sequence[JudgedLesion], inserted: Sequence[JudgedLesion]
) -> TwoSampleTest | None:
    """Take one lesion of each kind from each patient, and keep the two in the same fold."""
    sides = [{lesion.patient: lesion.texture for lesion in side} for side in (real, inserted)]
    if not all(sides):
        return None
    shared = sorted(sides[0].keys() & sides[1].keys())
    orders = [[*shared, *sorted(side.keys() - set(shared))] for side in sides]
    first, second = (
        np.stack([side[patient] for patient in order])
        for side, order in zip(sides, orders, strict=True)
    )
    return two_sample_test(first, second, orders[0])
