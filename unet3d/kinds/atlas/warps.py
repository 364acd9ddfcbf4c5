"""Diffeomorphic warps between a scan's grid and the template's.

A warp is an affine map after the flow of a stationary velocity field. Vectors are in mm, with
their components in `grid_sample`'s order: width, height, depth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.structs import Shape, Spacing

_MARGIN = 0.125  # The template reaches this share of the field of view beyond each of its sides.
_SQUARINGS = 4


class Warps(NamedTuple):
    affine: Tensor  # (scan, 3, 4), less the identity. Each column is a displacement in mm.
    velocity: Tensor  # (scan, 3, depth, height, width), on a lattice of knots.

    def part(self, scans: slice | list[int]) -> "Warps":
        return Warps(self.affine[scans], self.velocity[scans])

    def mirrored(self) -> "Warps":
        """Return the warps of the scans' mirror images, onto the template's."""
        sign = self.affine.new_tensor([-1, 1, 1, 1])
        velocity = self.velocity.flip(-1) * sign[:3].view(3, 1, 1, 1)
        return Warps(self.affine * sign[:3, None] * sign, velocity)


def joined(parts: Sequence[Warps]) -> Warps:
    return Warps(*(torch.cat(each) for each in zip(*parts, strict=True)))


def identity(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return each voxel's middle as (1, depth, height, width, 3). The volume spans -1 to 1."""
    return F.affine_grid(torch.eye(3, 4, device=device)[None], [1, 1, *shape], align_corners=False)


def look_up(volume: Tensor, points: Tensor) -> Tensor:
    """Interpolate one volume, or one for each set of points. Its edges go on for ever."""
    volumes = volume.expand(len(points), *volume.shape[1:])
    return F.grid_sample(volumes, points, padding_mode="border", align_corners=False)


def splat(values: Tensor, points: Tensor, shape: Sequence[int]) -> Tensor:
    """Add each value to the voxels around its point. This is the transpose of `look_up`."""
    with torch.enable_grad():
        empty = values.new_zeros(*values.shape[:2], *shape).requires_grad_()
        return torch.autograd.grad(look_up(empty, points.detach()), empty, values)[0]


def smoothed(volumes: Tensor, passes: int = 1) -> Tensor:
    """Filter the last three axes with [1, 2, 1] / 4."""
    for axis in [-3, -2, -1] * passes:
        size = volumes.shape[axis]
        first, last = volumes.narrow(axis, 0, 1), volumes.narrow(axis, size - 1, 1)
        wide = torch.cat([first, volumes, last], axis)
        volumes = (wide.narrow(axis, 0, size) + wide.narrow(axis, 2, size)).mul(0.25) + volumes / 2
    return volumes


def blur_gains(shape: Sequence[int], widths: Sequence[float]) -> Tensor:
    """Return the gain at each frequency of a Gaussian blur, whose `widths` are in voxels."""
    axes = [width * torch.fft.fftfreq(size) for size, width in zip(shape, widths, strict=True)]
    return torch.exp(
        -2 * math.pi**2 * torch.stack(torch.meshgrid(axes, indexing="ij")).square().sum(0)
    )


def filtered(volumes: Tensor, gains: Tensor) -> Tensor:
    return torch.fft.ifftn(torch.fft.fftn(volumes, dim=(-3, -2, -1)) * gains, dim=(-3, -2, -1)).real


def resized(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    if list(volumes.shape[2:]) == list(shape):
        return volumes
    grows = math.prod(shape) > math.prod(volumes.shape[2:])
    return F.interpolate(volumes, list(shape), mode="trilinear" if grows else "area")


@dataclass(frozen=True)
class Domain:
    """The scans' common grid."""

    shape: Shape
    spacing: Spacing

    @property
    def voxel(self) -> float:
        """The side in mm of a cube as large as a voxel."""
        return math.prod(self.spacing) ** (1 / 3)

    def coarsened(self, factor: float) -> list[int]:
        """Return the shape for cubes of `factor` voxels. Slices that are thicker stay whole."""
        sides = zip(self.shape, self.spacing, strict=True)
        if factor == 1:
            return list(self.shape)
        return [min(max(round(n * mm / (factor * self.voxel)), 2), n) for n, mm in sides]

    def template_shape(self, factor: float = 1) -> list[int]:
        sides = zip(self.coarsened(factor), self._growth, strict=True)
        return [round(size * growth) for size, growth in sides]

    @property
    def _growth(self) -> list[float]:
        """By whole voxels, so that the identity needs no interpolation."""
        return [1 + 2 * math.ceil(_MARGIN * size) / size for size in self.shape]

    def _half_sides(self, like: Tensor) -> Tensor:
        return like.new_tensor([n * mm / 2 for n, mm in zip(self.shape, self.spacing, strict=True)])

    def flow(self, velocity: Tensor) -> Tensor:
        """Return the displacement after unit time, by scaling and squaring (Arsigny et al., 2006).

        Many small steps cannot fold, as one large one could. As in log-demons (Vercauteren et al.,
        2008), its gradient is taken to be the velocity's own, which saves most of the work.
        """
        with torch.no_grad():
            knots, half = identity(velocity.shape[2:], velocity.device), self._half_sides(velocity)
            moved = velocity / 2**_SQUARINGS
            for _ in range(_SQUARINGS):
                moved = moved + look_up(moved, knots + moved.movedim(1, -1) / half.flip(0))
        return velocity + (moved - velocity.detach())

    def points(self, warps: Warps, shape: Sequence[int] | None = None) -> Tensor:
        """Return where each voxel lies in the template, as (scan, depth, height, width, 3)."""
        shape, half = shape or self.shape, self._half_sides(warps.affine).flip(0)
        moved = resized(self.flow(warps.velocity), shape).movedim(1, -1) / half
        places = (identity(shape, half.device) + moved).flatten(1, 3)
        affine = warps.affine / half[:, None]
        places = places + places @ affine[..., :3].mT + affine[:, None, :, 3]
        return (places / half.new_tensor(self._growth[::-1])).view(-1, *shape, 3)

    def strain(self, velocity: Tensor) -> Tensor:
        """Return the mean square of each field's derivatives."""
        steps = 2 * self._half_sides(velocity) / velocity.new_tensor(velocity.shape[2:])
        slopes = (velocity.diff(dim=2 + axis) / steps[axis] for axis in range(3))
        squares = [each.square().flatten(1).mean(1).nan_to_num() for each in slopes]
        return torch.stack(squares).sum(0)
