"""A 3x3x3 convolution as six 2D ones, by Winograd's F(4, 3) along depth (Lavin and Gray, 2016).

Four output planes take six plane convolutions instead of twelve. It is for CPUs: cuDNN chooses its
own algorithms, and the transforms need more precision than fp16 has.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # In 24ths.
# Transposed, so that as in _INPUT a row is a plane and a column is a slice of the tile.
_OUTPUT = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))
_TILE = 4

Table = Sequence[Sequence[int]]


def _tiles(table: Table, like: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """For each tile, the table's columns that fall within the volume, and their slices of it.

    Input tiles overlap. The slices beyond the volume are zero, so their columns are left out.
    """
    matrix, depth = like.new_tensor(table), like.shape[2]
    width = matrix.shape[1]
    for start in range(-(width - _TILE) // 2, depth - (width - _TILE) // 2, _TILE):
        first, last = max(start, 0), min(start + width, depth)
        yield matrix[:, first - start : last - start], slice(first, last)


def _to_planes(table: Table, volumes: Tensor) -> Tensor:
    """Six batches of channels-last planes, as (6, batch * tiles, channel, height, width).

    Each tile is one matrix product, which reads and writes every value once.
    """
    batch, channels, _, height, width = volumes.shape
    slices, tiles = volumes.movedim(1, -1).contiguous().flatten(2), list(_tiles(table, volumes))
    planes = slices.new_empty(len(table), batch, len(tiles), slices.shape[2])
    for index in range(batch):
        for tile, (matrix, span) in enumerate(tiles):
            planes[:, index, tile].addmm_(matrix, slices[index, span], beta=0)
    return planes.view(len(table), -1, height, width, channels).movedim(-1, 2)


def _to_volumes(table: Table, sets: Iterable[Tensor], like: Tensor, channels: int) -> Tensor:
    """The transpose of `_to_planes`."""
    batch, _, depth, height, width = like.shape
    tiles = list(_tiles(table, like))
    planes = like.new_empty(len(table), batch * len(tiles), height, width, channels)
    for place, each in enumerate(sets):
        planes[place] = each.movedim(1, -1)
    planes = planes.view(len(table), batch, len(tiles), -1)
    slices = like.new_zeros(batch, depth, planes.shape[3])
    for index in range(batch):
        for tile, (matrix, span) in enumerate(tiles):
            slices[index, span].addmm_(matrix.T, planes[:, index, tile])
    return slices.view(batch, depth, height, width, channels).movedim(-1, 1)


def _kernels(weight: Tensor) -> Tensor:
    mixed = torch.einsum("ij,ocjhw->iohwc", weight.new_tensor(_KERNEL) / 24, weight)
    return mixed.contiguous().movedim(-1, 2)


def forward(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    pairs = enumerate(zip(_to_planes(_INPUT, features), _kernels(weight), strict=True))
    # The second plane enters every output with weight 1, so it can carry the bias.
    planes = (
        F.conv2d(each, kernel, bias if at == 1 else None, padding=1) for at, (each, kernel) in pairs
    )
    return _to_volumes(_OUTPUT, planes, features, len(weight))


def backward(upstream: Tensor, features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the features, the weight and the bias."""
    sets = (_to_planes(_OUTPUT, upstream), _to_planes(_INPUT, features), _kernels(weight))
    plain_2d = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False])
    by_kernel = []

    def by_planes() -> Iterator[Tensor]:
        for each in zip(*sets, strict=True):
            planes, kernel, _ = torch.ops.aten.convolution_backward(*each, None, *plain_2d)
            by_kernel.append(kernel)
            yield planes

    return (
        _to_volumes(_INPUT, by_planes(), features, features.shape[1]),
        torch.einsum("ij,iochw->ocjhw", weight.new_tensor(_KERNEL) / 24, torch.stack(by_kernel)),
        upstream.sum((0, 2, 3, 4)),
    )


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        return forward(features, weight, bias).contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in backward(upstream, *ctx.saved_tensors))
