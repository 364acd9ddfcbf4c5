"""Choose a faster exact form of a convolution where torch's own CPU kernel is slow."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unet3d.models import winograd

_FEW_VOXELS = 32
_WINOGRAD_CHANNELS = 32
_WINOGRAD_VOXELS_A_CHANNEL = 16
_WINOGRAD_DEPTH = 7
_enabled = True


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """For the planner, whose fake tensors stand in for a card's."""
    global _enabled
    _enabled = False
    try:
        yield
    finally:
        _enabled = True


def suits_winograd(features: Tensor, weight: Tensor) -> bool:
    return (
        _enabled
        and features.is_cpu
        and features.dtype.itemsize >= 4
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[2] == 3
        and min(weight.shape[:2]) >= _WINOGRAD_CHANNELS
        and features[:, 0].numel() >= _WINOGRAD_VOXELS_A_CHANNEL * len(weight)
        and features.shape[2] >= _WINOGRAD_DEPTH
    )


def _as_matrix_product(features: Tensor, conv: nn.Conv3d) -> Tensor:
    """On a few voxels the cost is all in the weights, which this reads once and never reorders."""
    patches = F.pad(features, [taps // 2 for taps in conv.kernel_size[::-1] for _ in range(2)])
    for axis, taps in enumerate(conv.kernel_size, start=2):
        patches = patches.unfold(axis, taps, 1)
    output = F.linear(patches.movedim(1, 4).flatten(4), conv.weight.flatten(1), conv.bias)
    return output.movedim(-1, 1).contiguous()


def convolve(features: Tensor, conv: nn.Conv3d) -> Tensor:
    """`conv(features)`, for a convolution that keeps the size."""
    if suits_winograd(features, conv.weight):
        return winograd.Convolution.apply(features, conv.weight, conv.bias)
    if _enabled and features.is_cpu and features[:, 0].numel() <= _FEW_VOXELS:
        return _as_matrix_product(features, conv)
    return conv(features)
