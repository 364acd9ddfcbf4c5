"""Inpainting: fill a region, given the scan around it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.spaces.base import Space
from unet3d.structs import MASK, REGION, SCAN, Batch, Channels, Kind, Tensors

_MOST_PARTS = 3
_RADII = (0.08, 0.4)  # As shares of each side.


def _uniform(generator: torch.Generator, count: int) -> list[float]:
    return torch.rand(count, generator=generator, device=generator.device).tolist()


def _random_region(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a few ellipsoids and boxes. Each holds at least its centre voxel."""
    region, sizes = torch.zeros_like(like, dtype=torch.bool), like.shape[1:]
    axes = torch.meshgrid(*(torch.arange(n, device=like.device) for n in sizes), indexing="ij")
    for _ in range(1 + int(_uniform(generator, 1)[0] * _MOST_PARTS)):
        power = 2 if _uniform(generator, 1)[0] < 0.5 else 16  # An ellipsoid, or nearly a box.
        distance = torch.zeros((), device=like.device)
        for axis, size in zip(axes, sizes, strict=True):
            centre, radius = _uniform(generator, 2)
            radius = size * (_RADII[0] + radius * (_RADII[1] - _RADII[0]))
            distance = distance + ((axis - int(centre * size)) / radius) ** power
        region |= distance <= 1
    return region


def _label_region(mask: Tensor, generator: torch.Generator) -> Tensor | None:
    """Choose one of the mask's labels, and grow it by a voxel to cover its blurred edge."""
    present = [label for label in mask.unique().tolist() if label]
    if not present:
        return None
    chosen = mask == present[int(_uniform(generator, 1)[0] * len(present))]
    return F.max_pool3d(F.pad(chosen.float(), (1,) * 6), 3, 1).bool()


class Inpainting(Conditioner):
    """Training hides random regions, or labelled structures, and the network sees the rest."""

    needs = (SCAN, REGION)
    reads_voxels = True

    def __init__(self, regions: str = "random") -> None:
        self._share_by_label = {"random": 0, "both": 0.5, "labels": 1}[regions]
        self.reads = {MASK: Kind.LABEL_MAP} if self._share_by_label else {}

    def channel_names(self, space: Space) -> Channels:
        names = [*space.folded_names(["known voxels"]), *space.encoded_names("known scan")]
        return Channels(spatial=names)

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        regions = []
        for index, generator in enumerate(generators):
            region = None
            if _uniform(generator, 1)[0] < self._share_by_label:
                region = _label_region(batch.inputs[MASK][index], generator)
            if region is None:
                region = _random_region(batch.voxels[index], generator)
            regions.append(region)
        return {**batch.inputs, SCAN: batch.voxels, REGION: torch.stack(regions)}

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        known = (~inputs[REGION]).float()
        channels = [space.fold(known), space.encode(inputs[SCAN] * known)]
        return Conditioning(spatial=torch.cat(channels, dim=1))
