"""Anti-aliased resampling of a scan onto the model's grid."""

import numpy as np
import torch
from scipy import ndimage

from unet3d.data.geometry.grid import PADDING_BELOW_HU
from unet3d.data.intensity import IntensityScale
from unet3d.runtime.errors import InputError
from unet3d.structs import Shape, Volume

_SLAB_VOXELS = 1 << 20
_BLOCK = 32


def _axis_weights(size: int, start: float, step: float, count: int) -> torch.Tensor:
    """A (count, size) matrix: a Gaussian against aliasing, then linear interpolation.

    Edges repeat, so nothing outside the scan bleeds in. Rows beyond the scan are zero.
    """
    positions = start + step * np.arange(count)
    # A header's rounding must not turn a plain copy into an interpolation.
    if np.abs(positions - positions.round()).max() < 1e-3:
        positions = positions.round()
    sigma = max(step - 1, 0) / 2
    radius = int(4 * sigma + 0.5)
    offsets = np.arange(-radius, radius + 1)
    gaussian = np.exp(-0.5 * (offsets / sigma) ** 2) if radius else np.ones(1)
    gaussian /= gaussian.sum()
    clamped = np.clip(positions, 0, size - 1)
    below = np.floor(clamped).astype(int)
    weights = np.zeros((count, size))
    for neighbour, share in ((below, 1 - (clamped - below)), (below + 1, clamped - below)):
        columns = np.clip(neighbour[:, None] + offsets, 0, size - 1)
        np.add.at(weights, (np.arange(count)[:, None], columns), share[:, None] * gaussian)
    weights[(positions < -0.5) | (positions > size - 0.5)] = 0
    return torch.from_numpy(weights).float()


def _apply(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values @ weights.T`, block by block, since the weights are zero off a narrow band."""
    blocks = []
    for rows in weights.split(_BLOCK):
        used = np.flatnonzero(rows.numpy().any(axis=0))
        band = slice(used[0], used[-1] + 1) if len(used) else slice(0)
        blocks.append(values[..., band] @ rows[:, band].T)
    return torch.cat(blocks, dim=-1)


def _windowed(voxels: np.ndarray, scale: IntensityScale) -> np.ndarray:
    values = np.array(voxels, dtype=np.float32, order="C")
    if scale.window[0] < scale.padding_value:
        values[values < PADDING_BELOW_HU] = scale.padding_value
    return np.clip(values, *scale.window, out=values)


def _resample_axes(
    voxels: np.ndarray, starts: np.ndarray, steps: np.ndarray, shape: Shape, scale: IntensityScale
) -> np.ndarray:
    """Return windowed values less that of air, so that whatever lies beyond the scan is zero."""
    air = float(np.clip(scale.padding_value, *scale.window))
    depth, height, width = map(_axis_weights, voxels.shape, starts, steps, shape)
    planes = torch.empty(len(voxels), *shape[1:])
    # A slab at a time, so that no float copy of a whole scan exists.
    slab = max(1, _SLAB_VOXELS // voxels[0].size)
    for first in range(0, len(voxels), slab):
        values = torch.from_numpy(_windowed(voxels[first : first + slab], scale)).sub_(air)
        planes[first : first + slab] = _apply(height, _apply(width, values).mT).mT
    return (depth @ planes.flatten(1)).reshape(shape).numpy()


def _index_map(volume: Volume, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset that take the grid's (depth, height, width) to the volume's."""
    to_source = np.linalg.inv(volume.affine) @ affine
    return to_source[:3, :3][::-1, ::-1], to_source[:3, 3][::-1]


def resample_labels(labels: Volume, affine: np.ndarray, shape: Shape) -> Volume:
    """Take the nearest label by world position, so that no label is invented."""
    matrix, offset = _index_map(labels, affine)
    # The nudge settles exact ties the same way whatever the rounding in the file's header.
    voxels = ndimage.affine_transform(
        labels.voxels[0], matrix, offset + 1e-3, shape, order=0, mode="grid-constant"
    )
    return Volume(voxels[None], affine)


def interpolated(volume: Volume, affine: np.ndarray, shape: Shape, beyond: float) -> Volume:
    """Linearly, with no window or scale. On its own grid, a volume keeps its values."""
    matrix, offset = (each.round(4) for each in _index_map(volume, affine))
    voxels = ndimage.affine_transform(
        volume.voxels[0], matrix, offset, shape, order=1, mode="nearest"
    )
    voxels[~coverage(volume, affine, shape)[0]] = beyond if voxels.dtype.kind != "u" else 0
    return Volume(voxels[None], affine)


def coverage(volume: Volume, affine: np.ndarray, shape: Shape) -> np.ndarray:
    """Which voxels of the grid lie within the volume."""
    everywhere = Volume(np.broadcast_to(np.uint8(1), (1, *volume.shape)), volume.affine)
    return resample_labels(everywhere, affine, shape).voxels.astype(bool)


def resample(volume: Volume, affine: np.ndarray, shape: Shape, scale: IntensityScale) -> Volume:
    """Bring a RAS scan onto the grid, in [-1, 1]. What it does not cover is air."""
    voxels = volume.voxels[0]
    matrix, offset = _index_map(volume, affine)
    drift = np.abs(matrix - np.diag(matrix.diagonal())) @ shape
    if drift.max() < 0.05:
        above_air = _resample_axes(voxels, offset, matrix.diagonal(), shape, scale)
    else:
        # Oblique or tilted: smooth and shrink along the scan's own axes, then turn it.
        sizes = np.array(voxels.shape)
        counts = np.ceil(sizes / np.maximum(np.linalg.norm(matrix, axis=1), 1) - 1e-3).astype(int)
        depth, height, width = counts = np.maximum(counts, 1)
        steps = sizes / counts
        starts = (steps - 1) / 2
        shrunk = _resample_axes(voxels, starts, steps, (depth, height, width), scale)
        grid = (matrix / steps[:, None], (offset - starts) / steps, shape)
        above_air = ndimage.affine_transform(shrunk, *grid, order=1, mode="nearest")
        covered = np.ones(shrunk.shape, np.uint8)
        above_air *= ndimage.affine_transform(covered, *grid, order=0, mode="grid-constant")
    scaled = scale.normalise(above_air + float(np.clip(scale.padding_value, *scale.window)))
    if not np.abs(scaled).max() <= 1 + 1e-5:
        raise InputError(
            f"data.intensity._target_: {type(scale).__name__}.normalise gives values from "
            f"{scaled.min():.4g} to {scaled.max():.4g}. Keep them within -1 to 1."
        )
    return Volume(scaled[None], affine)
