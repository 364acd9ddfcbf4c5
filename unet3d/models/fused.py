"""GroupNorm, timestep shift, SiLU and convolution as one operation that saves only its inputs.

The plain sequence keeps three tensors for backward, two of them in fp32 under CUDA autocast. This
one keeps the input, in the working precision, and recomputes the cheap steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unet3d.models import winograd
from unet3d.models.cpu_kernels import convolution_backward, misses_onednn, suits_winograd

_SPACE = (2, 3, 4)
# Below this many values, a tensor's memory is no concern and torch's own norm takes fewer calls.
LARGE = 2**19


def is_large(features: Tensor, channels: int) -> bool:
    return features[:, 0].numel() * channels >= LARGE


def layout_for(features: Tensor, channels: int) -> torch.memory_format:
    """Weights stay contiguous; each convolution picks the faster layout for its own size."""
    # cuDNN has channels-last kernels for its tensor cores, and transposes for the rest.
    supported = not features.is_cuda or working_dtype(features) != torch.float32
    fast = supported and is_large(features, channels)
    return torch.channels_last_3d if fast else torch.contiguous_format


def working_dtype(features: Tensor) -> torch.dtype:
    device = features.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else features.dtype


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.to(like.dtype)[:, :, None, None, None]


def _group_mean(channel_sums: Tensor, groups: int, voxels: int) -> Tensor:
    """From (batch, channel) sums over space to each channel's group mean, in the same shape."""
    grouped = channel_sums.unflatten(1, (groups, -1))
    return (grouped.mean(2, keepdim=True) / voxels).expand_as(grouped).flatten(1)


def _sum_of_squares(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values.square().sum(_SPACE)
    return torch.linalg.vector_norm(
        values, dim=_SPACE, dtype=dtype
    ).square()  # fp16 would overflow.


def _centre(parts: Sequence[Tensor], mean: Tensor) -> Tensor:
    if len(parts) == 1:
        return parts[0] - _spread(mean, parts[0])
    return torch.cat(list(parts), dim=1).sub_(_spread(mean, parts[0]))


def padding_of(weight: Tensor) -> list[int]:
    return [taps // 2 for taps in weight.shape[2:]]


def _conv_backward(
    upstream: Tensor, features: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return convolution_backward(upstream, features, weight, [1, 1, 1], padding_of(weight))


class _NormActConv(torch.autograd.Function):
    """`offset` is (batch, channel): the norm's bias plus any shift."""

    @staticmethod
    def forward(
        ctx: Any,
        groups: int,
        eps: float,
        layout: torch.memory_format,
        gain: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor,
        *parts: Tensor,
    ) -> Tensor:
        dtype, voxels = parts[0].dtype, parts[0][0, 0].numel()
        exact = torch.promote_types(dtype, torch.float32)
        sums = torch.cat([part.sum(_SPACE, dtype=exact) for part in parts], dim=1)
        mean = _group_mean(sums, groups, voxels)
        hidden = _centre(parts, mean)
        inverse_std = (_group_mean(_sum_of_squares(hidden, exact), groups, voxels) + eps).rsqrt()
        hidden = hidden.mul_(_spread(gain * inverse_std, hidden)).add_(_spread(offset, hidden))
        ctx.save_for_backward(gain, offset, weight, mean, inverse_std, *parts)
        ctx.groups, ctx.layout, ctx.winograd = groups, layout, suits_winograd(hidden, weight)
        hidden = F.silu(hidden, inplace=True)
        if ctx.winograd:
            return winograd.forward(hidden, weight, bias)
        if misses_onednn(hidden, weight):
            output = F.conv3d(hidden.to_mkldnn(), weight, bias, padding=padding_of(weight))
            return output.to_dense().contiguous(memory_format=layout)
        kernel = weight.to(dtype, memory_format=layout)
        return F.conv3d(hidden, kernel, bias.to(dtype), padding=padding_of(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gain, offset, weight, mean, inverse_std, *parts = ctx.saved_tensors
        exact, voxels = mean.dtype, parts[0][0, 0].numel()
        centred, scale = _centre(parts, mean), gain * inverse_std
        normed = torch.addcmul(_spread(offset, centred), centred, _spread(scale, centred))
        upstream = upstream.contiguous(memory_format=ctx.layout)
        kernel = weight.to(centred.dtype, memory_format=ctx.layout)
        conv_backward = winograd.backward if ctx.winograd else _conv_backward
        gradient, weight_gradient, bias_gradient = conv_backward(upstream, F.silu(normed), kernel)
        gradient = torch.ops.aten.silu_backward(gradient, normed)
        del normed
        offset_gradient = gradient.sum(_SPACE, dtype=exact)
        gain_gradient = (gradient * centred).sum(_SPACE, dtype=exact) * inverse_std

        # Each input also moves its group's mean and variance.
        by_mean = inverse_std * _group_mean(gain * offset_gradient, ctx.groups, voxels)
        by_variance = inverse_std.square() * _group_mean(gain * gain_gradient, ctx.groups, voxels)
        gradient = gradient.mul_(_spread(scale, gradient)).sub_(_spread(by_mean, gradient))
        gradient = gradient.addcmul_(centred, _spread(-by_variance, gradient))
        weight_gradient = weight_gradient.to(weight.dtype).contiguous()
        return (
            *(None, None, None),
            *(gain_gradient.sum(0), offset_gradient, weight_gradient, bias_gradient),
            *gradient.split([part.shape[1] for part in parts], dim=1),
        )


def prepare(parts: Sequence[Tensor], channels: int) -> list[Tensor]:
    """Bring tensors to the working precision and layout once, so that every use shares them."""
    dtype, layout = working_dtype(parts[0]), layout_for(parts[0], channels)
    return [part.to(dtype).contiguous(memory_format=layout) for part in parts]


def norm_act_conv(
    parts: Sequence[Tensor], norm: nn.GroupNorm, conv: nn.Conv3d, shift: Tensor | None = None
) -> Tensor:
    """`conv(silu(norm(cat(parts)) + shift))`, where `shift` is (batch, channel)."""
    channels = max(conv.in_channels // len(parts), conv.out_channels)
    parts, layout = prepare(parts, channels), layout_for(parts[0], channels)
    offset = norm.bias.expand(len(parts[0]), -1) if shift is None else norm.bias + shift
    return _NormActConv.apply(
        norm.num_groups, norm.eps, layout, norm.weight, offset, conv.weight, conv.bias, *parts
    )


def pointwise(parts: Sequence[Tensor], conv: nn.Conv3d) -> Tensor:
    """A 1x1x1 convolution of `cat(parts)` as matrix products, with no concatenation to keep."""
    weights = conv.weight.flatten(1).split([part.shape[1] for part in parts], dim=1)
    output = F.linear(parts[0].movedim(1, -1), weights[0], conv.bias)
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        output = output + F.linear(part.movedim(1, -1), weight)
    return output.movedim(-1, 1)
