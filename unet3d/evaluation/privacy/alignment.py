"""How alike two volumes are once one is flipped, zoomed and shifted onto the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from unet3d.evaluation.scans import shrunk
from unet3d.reports.montage import display_window
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import Geometry

_FINE = (16, 48, 48)
_COARSE = (8, 16, 16)
_COARSE_REACH = (1, 2, 2)  # Voxels of shift, each way.
_BAND = (0.7, 2.0)  # Gaussian widths in voxels: the edges are the difference of two blurs.
_ZOOM_STEP = 0.08
_ITERATIONS = 4


@dataclass(frozen=True)
class Sketch:
    """A volume's edges at two sizes: without noise, and without the outline that all share."""

    fine: Tensor
    coarse: Tensor

    @classmethod
    def of(cls, values: np.ndarray, geometry: Geometry) -> "Sketch":
        volume = np.clip(values.astype(np.float32), *display_window(geometry))

        def edges(most: Sequence[int]) -> Tensor:
            small = shrunk(volume, most)
            sharp, blurred = (ndimage.gaussian_filter(small, s, mode="nearest") for s in _BAND)
            return torch.from_numpy(sharp - blurred)

        return cls(edges(_FINE), edges(_COARSE))


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows - rows.mean(dim=-1, keepdim=True), dim=-1)


def _coordinates(shape: Sequence[int]) -> Tensor:
    """(voxel, xyz) in grid_sample's terms."""
    return F.affine_grid(torch.eye(3, 4)[None], [1, 1, *shape], align_corners=False).view(-1, 3)


def _sample(channels: Tensor, points: Tensor) -> Tensor:
    """From (channel, depth, height, width) at (pose, voxel, xyz) to (pose, voxel, channel)."""
    grid = points[None, None]
    values = F.grid_sample(channels[None], grid, padding_mode="border", align_corners=False)
    return values[0, :, 0].permute(1, 2, 0)


def search(query: Sketch, bank: Tensor, widest_zoom: float) -> tuple[Tensor, Tensor]:
    """Try a lattice of poses on (scan, *coarse). Return the best correlations and their poses.

    There is one for each scan, then one for each scan mirrored, since bodies are near symmetric.
    A pose is three scales, of which a negative first one is a flip, and three shifts.
    """
    shape, count = query.coarse.shape, int(np.ceil(np.log(widest_zoom) / _ZOOM_STEP))
    reach = [min(most, (size - 1) // 3) for most, size in zip(_COARSE_REACH, shape, strict=True)]
    zooms = np.exp(_ZOOM_STEP * np.arange(-count, count + 1))
    scales = torch.tensor([[side * z, z, z] for side in (1, -1) for z in zooms]).float()
    # Each zoom is drawn once on a wider grid, whose windows are the shifts.
    wide = [size + 2 * extra for size, extra in zip(shape, reach, strict=True)]
    points = _coordinates(wide) * (torch.tensor(wide) / torch.tensor(shape)).flip(0)
    windows = _sample(query.coarse[None], points * scales[:, None]).reshape(-1, *wide)
    for axis, size in enumerate(shape):
        windows = windows.unfold(1 + axis, size, 1)
    variants = _unit(windows.reshape(-1, shape.numel()))
    best, chosen = (variants @ _unit(bank.flatten(1)).T).unflatten(0, (2, -1)).max(dim=1)
    chosen[1] += len(variants) // 2
    best, chosen = best.flatten(), chosen.flatten()
    offsets = torch.tensor(list(product(*(range(-extra, extra + 1) for extra in reach))))
    scale = scales[chosen // len(offsets)]
    shift = (2 * offsets[chosen % len(offsets)] / torch.tensor(shape)).flip(1)
    return best, torch.cat([scale, scale * shift], dim=1)


def _blurs(volumes: Tensor) -> Tensor:
    """(scan, voxel, 4): each volume, and how it changes when blurred along each axis."""
    padded = F.pad(volumes, (1,) * 6, mode="replicate")
    curvatures = [
        (padded.roll(1, axis) + padded.roll(-1, axis))[:, 1:-1, 1:-1, 1:-1] - 2 * volumes
        for axis in (1, 2, 3)
    ]
    return torch.stack([volumes, *curvatures], dim=-1).flatten(1, 3)


def _least_squares(columns: Tensor, wanted: Tensor) -> Tensor:
    normal = columns.mT @ columns
    damping = torch.diag_embed(1e-5 * normal.diagonal(dim1=1, dim2=2) + 1e-6)
    return torch.linalg.solve(normal + damping, columns.mT @ wanted)


def refine(
    volume: Tensor, targets: Tensor, poses: Tensor, most_points: int
) -> tuple[Tensor, Tensor]:
    """Improve the poses by Gauss-Newton steps. Return the correlations in the overlap, and them.

    Resampling blurs a copy, so each target may be blurred to match.
    """
    slopes = [
        torch.gradient(volume, spacing=2 / size, dim=axis)[0] if size > 1 else volume * 0
        for axis, size in enumerate(volume.shape)
    ]
    channels, points = torch.stack([volume, *slopes[::-1]]), _coordinates(volume.shape)
    # The outermost voxels are left out: a zoom or a shift fills them with padding.
    bounds = torch.tensor([1 - 2 / size if size > 4 else 1 for size in volume.shape[::-1]])
    kept = (points.abs() <= bounds).all(dim=-1).nonzero()[:, 0]
    kept = kept[torch.randperm(len(kept), generator=torch_generator("points"))[:most_points]]
    points, blurs, start = points[kept], _blurs(targets)[:, kept], poses
    for _ in range(_ITERATIONS):
        moved = points * poses[:, None, :3] + poses[:, None, 3:]
        inside = (moved.abs() <= bounds).all(dim=-1, keepdim=True)
        values, slope = (_sample(channels, moved) * inside).split([1, 3], dim=-1)
        columns = torch.cat([-slope * points, -slope, blurs * inside], dim=-1)
        poses = poses + _least_squares(columns, values)[:, :6, 0]
        poses = poses.clamp(start - 0.2, start + 0.2)
    fitted = columns[..., 6:] @ _least_squares(columns[..., 6:], values)
    return F.cosine_similarity(values, fitted)[:, 0], poses
