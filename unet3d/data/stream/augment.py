"""Flip, zoom, affine warp and deformation, decided by the generator that the caller passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from unet3d.data.geometry.grid import spacing_of
from unet3d.structs import AFFINE, Volume

_CONTROL_POINTS = 4
# Standard deviations: in radians, as a logarithm, and in halves of the volume's side.
_TURN, _STRETCH, _SHIFT = 0.07, 0.06, 0.06


def _zoomed(values: torch.Tensor, factor: float, mode: str) -> torch.Tensor:
    """Scale every axis but the first about its middle, and crop or repeat the edges to fit.

    It equals MONAI's `Zoom`, whose import would add a third to the time that a run takes to start.
    """
    sizes = [math.floor(size * factor) for size in values.shape[1:]]
    zoomed = F.interpolate(values[None].float(), sizes, mode=mode)[0]
    for axis, (old, new) in enumerate(zip(values.shape[1:], sizes, strict=True), start=1):
        first = new // 2 - old // 2 if new > old else -((old - new) // 2)
        zoomed = zoomed.index_select(axis, torch.arange(first, first + old).clamp(0, new - 1))
    return zoomed


def _zoom(voxels: torch.Tensor, factor: float) -> torch.Tensor:
    """A trilinear zoom, in-plane and then in depth, which takes half as long as all at once."""
    planes = _zoomed(voxels.flatten(0, 1), factor, "bilinear")
    along_depth = _zoomed(torch.eye(voxels.shape[1]), factor, "linear")
    return (along_depth.T @ planes.reshape(*voxels.shape[:2], -1)).view(voxels.shape)


def _warp(voxels: torch.Tensor, amounts: Sequence[float], mode: str) -> torch.Tensor:
    """Turn about the body's long axis, stretch and shift, by `amounts` in standard deviations."""
    turn, aspect = _TURN * amounts[0], voxels.shape[2] / voxels.shape[3]
    cos, sin = math.cos(turn), math.sin(turn)
    matrix = torch.tensor([[cos, -sin * aspect, 0], [sin / aspect, cos, 0], [0, 0, 1]])
    stretch, shift = torch.tensor(amounts[1:]).view(2, 3)
    theta = torch.cat([matrix * (_STRETCH * stretch).exp(), _SHIFT * shift[:, None]], dim=1)
    grid = F.affine_grid(theta[None], [1, *voxels.shape], align_corners=False)
    return F.grid_sample(voxels[None].float(), grid, mode, "border", align_corners=False)[0]


@dataclass(frozen=True)
class Transform:
    """What is done to one example."""

    flip: bool = False
    zoom: float = 1.0
    affine: tuple[float, ...] = ()  # Empty if the run never warps, and zeros if it does not now.

    def vector(self) -> torch.Tensor:
        """All zero for no change. Resampling also blurs, so that has a channel of its own."""
        warp = [any(self.affine), *self.affine] if self.affine else []
        return torch.tensor([self.flip, self.zoom != 1, 10 * math.log(self.zoom), *warp])

    def __call__(self, voxels: torch.Tensor) -> torch.Tensor:
        if self.flip:
            voxels = voxels.flip(-1)  # Width is the patient's left-right axis.
        if self.zoom != 1 and min(voxels.shape[1:]) > 1:
            voxels = _zoom(voxels, self.zoom)
        return _warp(voxels, self.affine, "bilinear") if any(self.affine) else voxels

    def of_mask(self, labels: torch.Tensor) -> torch.Tensor:
        if self.flip:
            labels = labels.flip(-1)
        if self.zoom != 1 and min(labels.shape[1:]) > 1:
            labels = _zoomed(labels, self.zoom, "nearest-exact").to(labels.dtype)
        if any(self.affine):
            labels = _warp(labels, self.affine, "nearest").to(labels.dtype)
        return labels


@dataclass(frozen=True)
class Augmentation:
    flip_probability: float = 0.0
    zoom_probability: float = 0.0
    zoom_range: Sequence[float] = (1.0, 1.0)
    tell_model: bool = False
    affine_probability: float = 0.0

    def draw(self, rng: np.random.Generator) -> Transform:
        low, high = self.zoom_range
        flip, zoom, factor = rng.random(), rng.random(), rng.uniform(low, high)
        amounts = np.empty(0)
        if self.affine_probability:
            amounts = rng.normal(size=len(AFFINE) - 1).clip(-2, 2)
            amounts *= rng.random() < self.affine_probability
        factor = factor if zoom < self.zoom_probability else 1.0
        return Transform(flip < self.flip_probability, factor, (*amounts.tolist(),))


def deform(mask: Volume, millimetres: float, rng: np.random.Generator) -> Volume:
    """Move the labels smoothly, by about this much along each axis."""
    if not millimetres:
        return mask
    labels, unit = mask.voxels[0], np.eye(_CONTROL_POINTS)
    # Each axis's cubic weights of the control points, so that one slice is computed at a time.
    depth, height, width = (
        ndimage.zoom(unit, (size / _CONTROL_POINTS, 1), order=3, mode="nearest")
        for size in labels.shape
    )
    steps = rng.normal(0, millimetres, (3, *[_CONTROL_POINTS] * 3))
    steps /= np.reshape(spacing_of(mask.affine), (3, 1, 1, 1))
    moved, places = np.empty_like(labels), np.indices((1, *labels.shape[1:]))[:, 0]
    for index, weights in enumerate(depth):
        places[0] = index
        sources = places + height @ np.tensordot(weights, steps, (0, 1)) @ width.T
        moved[index] = ndimage.map_coordinates(labels, sources, order=0, mode="nearest")
    return Volume(moved[None], mask.affine)
