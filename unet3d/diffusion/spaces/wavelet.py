"""Diffusion on Haar bands: the same values on a coarser grid with more channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unet3d.diffusion.spaces.base import Space
from unet3d.diffusion.spaces.padding import crop, pad_to_multiple
from unet3d.structs import Shape


@dataclass(frozen=True)
class WaveletSpace(Space):
    """The Haar transform. The first band is each block's mean.

    A band of differences along k axes is scaled by gain**k. The gains are fixed, not measured,
    so that weights carry over to another cohort.
    """

    factors: Sequence[int] = (2, 2, 2)
    detail_gain: float = 2.0

    @property
    def channels(self) -> int:  # type: ignore[override]
        return math.prod(self.factors)

    @property
    def _axes(self) -> list[int]:
        return [2 + axis for axis, factor in enumerate(self.factors) if factor == 2]

    def encode(self, voxels: Tensor) -> Tensor:
        bands = pad_to_multiple(voxels, self.factors)
        for axis in self._axes:
            even, odd = bands.unflatten(axis, (-1, 2)).unbind(axis + 1)
            bands = torch.cat([(even + odd) / 2, (even - odd) * (self.detail_gain / 2)], dim=1)
        return bands

    def _inverse(self, bands: Tensor) -> Tensor:
        for axis in reversed(self._axes):
            mean, detail = bands.chunk(2, dim=1)
            detail = detail / self.detail_gain
            bands = torch.stack([mean + detail, mean - detail], axis + 1).flatten(axis, axis + 1)
        return bands

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        return crop(self._inverse(encoded), shape)

    def clip(self, encoded: Tensor) -> Tensor:
        return self.encode(self._inverse(encoded).clamp(-1, 1))

    channels_per_mask = channels
