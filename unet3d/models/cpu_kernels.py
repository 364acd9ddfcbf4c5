"""Choose another exact form of a convolution where torch's own CPU kernel is slow or wrong."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from unet3d.models import winograd

_FEW_VOXELS = 32
# Of in * out / (in + out): the work that is saved, over the values that must be transformed.
_WINOGRAD_CHANNELS = 20
_WINOGRAD_VOXELS_A_CHANNEL = 16
_WINOGRAD_DEPTH = 7
# With one volume, torch uses oneDNN only if channels * depth * height is above this.
_ONEDNN_ROWS = 20_480
_ONEDNN_VOXELS_A_CHANNEL = 2  # With fewer, reordering the weights costs more than it saves.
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


def prefers_plain_layers(features: Tensor) -> bool:
    """In bf16 a CPU's convolutions are so quick that the tuned layers' extra passes lose."""
    casts = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if casts else features.dtype
    return _enabled and features.is_cpu and dtype == torch.bfloat16


class Conv3d(nn.Conv3d):
    """A convolution that trains in fp32 on a CPU where a volume is thinner than its kernel.

    With AVX-512 BF16, oneDNN computes such a weight gradient from memory that it never wrote.
    """

    def forward(self, features: Tensor) -> Tensor:
        sides = zip(features.shape[2:], self.kernel_size, strict=True)
        is_thin = any(side < taps for side, taps in sides)
        if not (is_thin and torch.is_grad_enabled() and prefers_plain_layers(features)):
            return super().forward(features)
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast("cpu", enabled=False):
            return self._conv_forward(features.float(), self.weight.float(), bias).bfloat16()


def misses_onednn(features: Tensor, weight: Tensor) -> bool:
    """Whether torch would take its generic kernel, which is up to ten times slower.

    Its rule was made for images, and leaves a volume's width out. It does use oneDNN for any
    tensor that is in oneDNN's own layout.
    """
    batch, channels, depth, height, width = features.shape
    return (
        _enabled
        and features.is_cpu
        and features.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not is_in_torch_dispatch_mode()  # The planner's counts need ordinary storage.
        and not torch._C._are_functorch_transforms_active()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and batch == 1
        and channels * depth * height <= _ONEDNN_ROWS
        and depth * height * width >= _ONEDNN_VOXELS_A_CHANNEL * len(weight)
    )


def suits_winograd(features: Tensor, weight: Tensor) -> bool:
    outputs, inputs = weight.shape[:2]
    return (
        _enabled
        and features.is_cpu
        and features.dtype.itemsize >= 4
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[2] == 3
        and inputs * outputs >= _WINOGRAD_CHANNELS * (inputs + outputs)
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
    return call_onednn(conv, features)


def convolution_backward(
    upstream: Tensor,
    features: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the features, the weight and the bias."""
    settings = (stride, padding, [1, 1, 1], False, [0, 0, 0], 1, [True, True, True])
    backward = torch.ops.aten.convolution_backward
    # oneDNN's layout has no second derivatives.
    if torch.is_grad_enabled() or not misses_onednn(features, weight):
        return backward(upstream, features, weight, [len(weight)], *settings)
    gradient, weight_gradient, bias_gradient = backward(
        upstream.to_mkldnn(), features.to_mkldnn(), weight.contiguous(), [len(weight)], *settings
    )
    return gradient.to_dense(), weight_gradient, bias_gradient


class _OneDnnConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.settings = stride, padding
        return F.conv3d(features.to_mkldnn(), weight, bias, stride, padding).to_dense()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        return *convolution_backward(upstream, features, weight, *ctx.settings), None, None


def call_onednn(conv: nn.Conv3d, features: Tensor) -> Tensor:
    """`conv(features)`, as quickly for one volume as for each of a batch."""
    has_hooks = conv._forward_hooks or conv._forward_pre_hooks
    is_plain = type(conv) in (nn.Conv3d, Conv3d) and not has_hooks
    if is_plain and misses_onednn(features, conv.weight):
        return _OneDnnConvolution.apply(features, conv.weight, conv.bias, conv.stride, conv.padding)
    return conv(features)
