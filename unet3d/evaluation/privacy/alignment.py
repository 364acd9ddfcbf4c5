"""Register a volume to other scans, allowing for turns, zooms, shifts and smooth warps.

Block matching gives a first displacement field, and Lucas-Kanade steps refine it. A field is
(scan, axis, depth, height, width) in voxels, and says where each of a scan's voxels lies in the
volume.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.structs import Shape

BLOCK = 5  # A block's side, in voxels.
_STRIDE, _REACH = 4, 4  # Between blocks, and how far each is searched for.
_STIFFNESS = (0.003, 0.01, 0.03)  # Of the field, in each round of the choice of shifts.
_SITE_SPACING = 4  # Of the local fits of a Lucas-Kanade step.
_DAMPING, _GAIN = 0.05, 1.5  # Averaging the local fits shortens a step, and the gain makes up.
_CORRELATION_WIDTH, _SOFTENING = 2.0, 0.02
_LEAST_OVERLAP = 0.6


def _gaussian(rows: Tensor, columns: Tensor, width: float) -> Tensor:
    """Return the matrix that averages values at the positions `columns` around each of `rows`."""
    return torch.softmax(-0.5 * ((rows[:, None] - columns) / width) ** 2, dim=1)


def _separable(volumes: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one matrix to each of the last three axes."""
    depth, height, width = matrices
    planes = height @ (volumes @ width.T)
    return (depth @ planes.flatten(-2)).unflatten(-1, planes.shape[-2:])


def _to_voxels(values: Tensor, sites: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Interpolate from a lattice, whose `sites` are the positions along each axis."""
    axes = zip(shape, sites, strict=True)
    return _separable(values, [_gaussian(torch.arange(n), at, _STRIDE / 2) for n, at in axes])


def _to_sites(volumes: Tensor, sites: Sequence[Tensor], width: float) -> Tensor:
    """Average the voxels around each site."""
    axes = zip(volumes.shape[-3:], sites, strict=True)
    return _separable(volumes, [_gaussian(at, torch.arange(n), width) for n, at in axes])


def _even_sites(shape: Sequence[int]) -> list[Tensor]:
    counts = [max(round(size / _SITE_SPACING), 1) for size in shape]
    return [(torch.arange(m) + 0.5) * n / m - 0.5 for n, m in zip(shape, counts, strict=True)]


def warp(volume: Tensor, fields: Tensor) -> tuple[Tensor, Tensor]:
    """Return the volume as each field deforms it, and which voxels came from inside it."""
    sizes = torch.tensor(volume.shape).view(3, 1, 1, 1)
    points = torch.from_numpy(np.indices(volume.shape, np.float32)) + fields
    grid = ((2 * points + 1) / sizes - 1).flip(1).movedim(1, -1)
    stacked = grid.flatten(0, 1)[None]
    values = F.grid_sample(volume[None, None], stacked, padding_mode="border", align_corners=False)
    return values.view(grid.shape[:-1]), (grid.abs() <= 1).all(dim=-1)


def resized(fields: Tensor, shape: Sequence[int]) -> Tensor:
    zoom = torch.tensor(shape) / torch.tensor(fields.shape[2:])
    return F.interpolate(fields, tuple(shape), mode="trilinear") * zoom.view(3, 1, 1, 1)


@dataclass(frozen=True)
class BlockMatching:
    """Compares small blocks on a lattice, each at every shift within reach."""

    shape: Shape

    @property
    def _sides(self) -> list[int]:
        return [min(BLOCK, size) for size in self.shape]

    @property
    def _reach(self) -> list[int]:
        return [min(_REACH, size // 4) for size in self.shape]

    @property
    def _corners(self) -> list[Tensor]:
        rooms = (size - side for size, side in zip(self.shape, self._sides, strict=True))
        return [torch.arange(room % _STRIDE // 2, room + 1, _STRIDE) for room in rooms]

    @property
    def _shifts(self) -> Tensor:
        return torch.cartesian_prod(*(torch.arange(-far, far + 1) for far in self._reach))

    def _windows(self, volume: Tensor) -> Tensor:
        for axis, side in enumerate(self._sides):
            volume = volume.unfold(axis, side, 1)
        return volume

    def blocks(self, scan: Tensor) -> Tensor:
        """Return (site, voxel). Each block has unit length, unless it is nearly flat."""
        corners = torch.cartesian_prod(*self._corners)
        return F.normalize(self._windows(scan)[corners.unbind(-1)].flatten(1), dim=-1, eps=1.0)

    def shifted_blocks(self, volume: Tensor) -> Tensor:
        """Return (site, shift, voxel)."""
        padded = F.pad(volume, [far for far in reversed(self._reach) for _ in range(2)])
        every = F.normalize(self._windows(padded).flatten(3), dim=-1, eps=1.0)
        corners = torch.cartesian_prod(*self._corners) + torch.tensor(self._reach)
        return every[(corners[:, None] + self._shifts).unbind(-1)]

    def likeness(self, blocks: Tensor, shifted: Tensor) -> Tensor:
        """Return, for (site, scan, voxel) `blocks`, how well each scan's match at their best."""
        sites = zip(blocks, shifted, strict=True)
        return torch.stack([(own @ moved.T).amax(dim=1) for own, moved in sites]).mean(dim=0)

    def fields(self, blocks: Tensor, shifted: Tensor) -> Tensor:
        """Choose for each block a shift that matches well, and agrees with its neighbours'."""
        scores, shifts = (blocks @ shifted.mT).transpose(0, 1), self._shifts.float()
        sites = [at + (side - 1) / 2 for at, side in zip(self._corners, self._sides, strict=True)]
        points = torch.cartesian_prod(*sites)
        neighbours = torch.softmax(-0.5 * (torch.cdist(points, points) / _STRIDE) ** 2, dim=1)
        confidence = scores.amax(dim=-1, keepdim=True).clamp(min=0) ** 4 + 1e-4
        field = torch.zeros(len(scores), len(points), 3)
        for stiffness in _STIFFNESS:
            chosen = (scores - stiffness * torch.cdist(field, shifts[None]) ** 2).argmax(dim=-1)
            field = neighbours @ (confidence * shifts[chosen]) / (neighbours @ confidence)
        return _to_voxels(field.mT.unflatten(2, [len(at) for at in sites]), sites, self.shape)


def _slopes(scans: Tensor) -> Tensor:
    slopes = [
        torch.gradient(scans, dim=axis)[0] if scans.shape[axis] > 1 else torch.zeros_like(scans)
        for axis in (1, 2, 3)
    ]
    return torch.stack(slopes, dim=1)


def refined(volume: Tensor, scans: Tensor, fields: Tensor, widths: Sequence[float]) -> Tensor:
    """Take one Lucas-Kanade step for each of these window widths, in voxels."""
    sites, slopes = _even_sites(volume.shape), _slopes(scans)
    products = slopes[:, :, None] * slopes[:, None]
    normals = {w: _to_sites(products, sites, w).movedim((1, 2), (-2, -1)) for w in set(widths)}
    damping = _DAMPING * slopes.square().mean(dim=(2, 3, 4)).amax(dim=1) + 1e-6
    ridge = damping.view(-1, 1, 1, 1, 1, 1) * torch.eye(3)
    for width in widths:
        warped, inside = warp(volume, fields)
        errors = _to_sites(slopes * ((scans - warped) * inside)[:, None], sites, width)
        step = torch.linalg.solve(normals[width] + ridge, errors.movedim(1, -1)[..., None])
        fields = fields + _GAIN * _to_voxels(step[..., 0].movedim(-1, 1), sites, volume.shape)
    return fields


def distances(volume: Tensor, scans: Tensor, fields: Tensor) -> Tensor:
    """Return 1 - the local correlation with each scan, as a geometric mean over the volume.

    That mean is low for a copy even if a part of it did not register.
    """
    warped, inside = warp(volume, fields)
    moments = torch.stack([warped * scans, warped**2, scans**2]) * inside
    shared, own, theirs = _to_sites(moments, _even_sites(volume.shape), _CORRELATION_WIDTH)
    contrast = (own * theirs + 1e-8).sqrt()
    logarithms = (1 + _SOFTENING - shared / contrast).log()
    mean = (logarithms * contrast).sum(dim=(1, 2, 3)) / contrast.sum(dim=(1, 2, 3))
    # A warp that moves most of a small volume out of view could match the rest by chance.
    lacking = (1 - inside.float().mean(dim=(1, 2, 3)) / _LEAST_OVERLAP).clamp(min=0)
    return (mean.exp() - _SOFTENING).clamp(min=1e-6) + lacking
