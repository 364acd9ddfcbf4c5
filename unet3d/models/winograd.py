"""A 3x3x3 convolution as six 2D ones, by Winograd's F(4, 3) along depth (Lavin and Gray, 2016).

Four output planes take six plane convolutions instead of twelve. It is for CPUs: cuDNN chooses its
own algorithms, and the transforms need more precision than fp16 has.
"""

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
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_TILE = 4


def _transforms(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Into and out of the (6 x tiles) planes, with the padding folded in, and the kernel's."""
    depth = features.shape[2]
    tiles = -(-depth // _TILE)
    padded = F.pad(torch.eye(depth, dtype=features.dtype), (0, 0, 1, tiles * _TILE + 1 - depth))
    into = torch.einsum("ij,tdj->itd", features.new_tensor(_INPUT), padded.unfold(0, 6, _TILE))
    kept = padded[1:-1].unflatten(0, (tiles, _TILE))
    out_of = torch.einsum("ji,tjd->itd", features.new_tensor(_OUTPUT), kept)
    return into.flatten(0, 1), out_of.flatten(0, 1), features.new_tensor(_KERNEL) / 24


def _to_planes(matrix: Tensor, volumes: Tensor) -> list[Tensor]:
    """Six batches of channels-last planes."""
    batch, channels, _, height, width = volumes.shape
    mixed = matrix @ volumes.movedim(1, -1).flatten(2)
    sets = mixed.view(batch, 6, -1, height, width, channels).unbind(1)
    return [each.flatten(0, 1).movedim(-1, 1) for each in sets]


def _to_volumes(matrix: Tensor, planes: list[Tensor], batch: int) -> Tensor:
    _, channels, height, width = planes[0].shape
    rows = [each.movedim(1, -1).reshape(batch, -1, height * width * channels) for each in planes]
    mixed = matrix.T @ torch.cat(rows, dim=1)
    return mixed.view(batch, -1, height, width, channels).movedim(-1, 1)


def _kernels(matrix: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("ij,ocjhw->iohwc", matrix, weight).contiguous().movedim(-1, 2)


def forward(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    into, out_of, for_kernel = _transforms(features)
    pairs = zip(_to_planes(into, features), _kernels(for_kernel, weight), strict=True)
    # The second plane enters every output with weight 1, so it can carry the bias.
    planes = [
        F.conv2d(*pair, bias if at == 1 else None, padding=1) for at, pair in enumerate(pairs)
    ]
    return _to_volumes(out_of, planes, len(features))


def backward(upstream: Tensor, features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the features, the weight and the bias."""
    into, out_of, for_kernel = _transforms(features)
    sets = (_to_planes(out_of, upstream), _to_planes(into, features), _kernels(for_kernel, weight))
    plain_2d = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False])
    results = [
        torch.ops.aten.convolution_backward(*each, None, *plain_2d)
        for each in zip(*sets, strict=True)
    ]
    del sets
    return (
        _to_volumes(into, [each[0] for each in results], len(features)),
        torch.einsum("ij,iochw->ocjhw", for_kernel, torch.stack([each[1] for each in results])),
        upstream.sum((0, 2, 3, 4)),
    )
