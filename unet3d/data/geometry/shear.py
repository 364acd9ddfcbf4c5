"""Take a gantry tilt out of a volume, for tools that know only axes at right angles."""

import numpy as np
from scipy import ndimage

from unet3d.structs import Volume

_NEGLIGIBLE_PIXELS = 0.05


def _squared(volume: Volume, axis: int, air: float | None) -> Volume:
    """Shift the slices along one of (width, height, depth), so that it is normal to them."""
    affine, others = volume.affine.copy(), [each for each in range(3) if each != axis]
    sizes, in_plane = np.array(volume.shape[::-1]), affine[:3, others]
    slip = np.zeros(3)  # In pixels, for each slice.
    slip[others] = np.linalg.lstsq(in_plane, affine[:3, axis], rcond=None)[0]
    if np.abs(affine[:3, :3] @ slip).max() < 1e-5 * np.linalg.norm(affine[:3, axis]):
        return volume
    affine[:3, axis] -= affine[:3, :3] @ slip
    reach = (slip * (sizes[axis] - 1)).round(2)
    if np.abs(reach).max() < _NEGLIGIBLE_PIXELS:  # A header's rounding, which ITK may still refuse.
        return Volume(volume.voxels, affine, origin=volume.origin)
    first, matrix = np.floor(np.minimum(reach, 0)), np.eye(3)
    affine[:3, 3] += affine[:3, :3] @ first
    matrix[:, axis] -= slip
    voxels = ndimage.affine_transform(
        volume.voxels[0],
        matrix=matrix[::-1, ::-1],
        offset=first[::-1],
        output_shape=tuple(sizes + np.ceil(np.abs(reach)).astype(int))[::-1],
        order=0 if air is None else 1,
        mode="grid-constant",
        cval=air or 0,
    )
    return Volume(voxels[None], affine, origin=volume.origin)


def without_shear(volume: Volume, air: float | None) -> Volume:
    """Return the volume on axes at right angles, or as it is if it has those.

    Each slice moves whole, in its plane, and `air` fills the corners. With None, the volume is a
    label map.
    """
    spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
    # Pixels are square, so the slices lie along the axis that differs, or else along the last.
    pixels = {axis: np.delete(spacing, axis) for axis in (2, 0, 1)}
    square = [axis for axis, (one, other) in pixels.items() if np.isclose(one, other, rtol=0.02)]
    across = square[0] if square else int(spacing.argmax())
    return _squared(_squared(volume, across, air), (across + 2) % 3, air)
