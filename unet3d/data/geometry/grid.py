"""Orientation and spacing."""

from collections.abc import Sequence
from typing import cast

import nibabel as nib
import numpy as np

from unet3d.structs import Geometry, Shape, Spacing, Volume

# Scanners mark voxels outside the scan circle with -2000 or less.
PADDING_BELOW_HU = -1500
MUCH_COARSER = 1.9  # One stage of a cascade doubles the resolution.


def spacing_of(affine: np.ndarray) -> Spacing:
    return cast("Spacing", tuple(np.linalg.norm(affine[:3, :3], axis=0)[::-1].tolist()))


def voxel_sides(affine: np.ndarray) -> Spacing:
    """Return the spacing with the slices' true distance, which a gantry's tilt shortens."""
    _, height, width = spacing_of(affine)
    return abs(float(np.linalg.det(affine[:3, :3]))) / (height * width), height, width


def is_placeholder(affine: np.ndarray) -> bool:
    """Whether it is what libraries give a bare array: voxels of 1 mm, at the origin or by it."""
    is_unit = np.allclose(np.abs(affine[:3, :3]), np.eye(3), atol=1e-5)
    return is_unit and bool(np.abs(affine[:3, 3]).max() <= 1)


def to_ras(volume: Volume) -> Volume:
    """Flip and transpose so that width grows to the right, height forward and depth upward."""
    orientation = nib.io_orientation(volume.affine)
    in_file_order = volume.voxels[0].T
    turned = nib.apply_orientation(in_file_order, orientation)
    affine = volume.affine @ nib.orientations.inv_ornt_aff(orientation, in_file_order.shape)
    return Volume(turned.T[None], affine)


def from_ras(voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Undo what `to_ras` does to the voxels of a volume with this affine."""
    back = nib.orientations.ornt_transform(
        nib.io_orientation(np.eye(4)), nib.io_orientation(affine)
    )
    return nib.apply_orientation(voxels[0].T, back).T[None]


def centred_affine(shape: Shape, spacing: Spacing, centre: np.ndarray | float = 0.0) -> np.ndarray:
    """The RAS grid of this shape and spacing whose middle lies at `centre`."""
    steps = np.array(spacing[::-1], dtype=float)
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = centre - steps * (np.array(shape[::-1]) - 1) / 2
    return affine


def on_grid(voxels: np.ndarray, geometry: Geometry) -> Volume:
    return Volume(voxels, centred_affine(geometry.shape, geometry.spacing))


def subdivided(affine: np.ndarray, factors: Sequence[float]) -> np.ndarray:
    """Return the affine of the same field of view, with each voxel split by these factors."""
    steps = 1 / np.array(factors[::-1], dtype=float)
    return affine @ nib.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
