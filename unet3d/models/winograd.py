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


def _tiled(padded: Tensor, table: Table) -> list[Tensor]:
    """For each column of the table, that slice of every tile. Input tiles overlap."""
    return list(padded.unfold(1, len(table[0]), _TILE).unbind(-1))


def _margins(table: Table, depth: int) -> tuple[int, int]:
    halo = (len(table[0]) - _TILE) // 2
    return halo, halo + -depth % _TILE


def _to_planes(table: Table, volumes: Tensor) -> Iterator[Tensor]:
    """Six batches of channels-last planes, one at a time."""
    padding = (0, 0, 0, 0, 0, 0, *_margins(table, volumes.shape[2]))
    slices = _tiled(F.pad(volumes.movedim(1, -1), padding).contiguous(), table)
    for row in table:
        (first, factor), *others = ((each, f) for each, f in zip(slices, row, strict=True) if f)
        planes = first * factor
        for each, factor in others:
            planes.add_(each, alpha=factor)
        yield planes.flatten(0, 1).movedim(-1, 1)


def _to_volumes(table: Table, sets: Iterable[Tensor], like: Tensor, channels: int) -> Tensor:
    """The transpose of `_to_planes`."""
    batch, _, depth, height, width = like.shape
    before, after = _margins(table, depth)
    padded = like.new_zeros(batch, before + depth + after, height, width, channels)
    slices = _tiled(padded, table)
    for row, planes in zip(table, sets, strict=True):
        for each, factor in zip(slices, row, strict=True):
            if factor:
                each.add_(planes.movedim(1, -1).unflatten(0, (batch, -1)), alpha=factor)
    return padded[:, before : before + depth].contiguous().movedim(-1, 1)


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
