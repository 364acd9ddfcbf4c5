"""The layers that a UNet level is made of. All take (batch, channel, depth, height, width)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unet3d.models import subpixel
from unet3d.models.cpu_kernels import Conv3d, call_onednn, convolve, prefers_plain_layers
from unet3d.models.fused import is_large, norm_act_conv, pointwise, prepare
from unet3d.models.kernels import blocks, convolutions, switch


def convolution(
    in_channels: int, out_channels: int, planar: bool, stride: tuple[int, int, int] = (1, 1, 1)
) -> nn.Conv3d:
    kernel, padding = ((1, 3, 3), (0, 1, 1)) if planar else ((3, 3, 3), (1, 1, 1))
    return Conv3d(in_channels, out_channels, kernel, stride, padding)


def apply_convolution(conv: nn.Conv3d, features: Tensor, fused: bool) -> Tensor:
    """`conv(features)`, in the kernels' layout if they are in use."""
    if not fused:
        return conv(features)
    if switch.runs_on(features):
        return convolutions.call(conv, features)
    return call_onednn(conv, features)


def is_tuned(features: Tensor, fused: bool) -> bool:
    """Whether the tuned layers are wanted, and are the faster ones for this tensor."""
    return fused and (switch.runs_on(features) or not prefers_plain_layers(features))


class TimestepEmbedding(nn.Module):
    def __init__(self, frequencies: int, channels: int, vector_length: int) -> None:
        super().__init__()
        self.frequencies = frequencies
        self.linear_1 = nn.Linear(2 * frequencies, channels)
        self.linear_2 = nn.Linear(channels, channels)
        # No bias, so a vector of zeros means "none" and still leaves no parameter unused.
        self.labels = nn.Linear(vector_length, channels, bias=False) if vector_length else None

    def forward(self, timesteps: Tensor, vector: Tensor | None) -> Tensor:
        octaves = torch.arange(self.frequencies, device=timesteps.device) / self.frequencies
        angles = timesteps[:, None].float() * torch.exp(-math.log(10_000) * octaves)
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.linear_1.weight.dtype)
        embedded = self.linear_2(F.silu(self.linear_1(waves)))
        if self.labels is not None:
            if vector is None:
                vector = waves.new_zeros(len(waves), self.labels.in_features)
            embedded = embedded + self.labels(vector.to(waves.dtype))
        return F.silu(embedded)


class ConditionSkip(nn.Module):
    """A linear path from a condition to the output, such as from a label to its usual HU."""

    def __init__(self, in_channels: int, out_channels: int, time_channels: int) -> None:
        super().__init__()
        self.conv_in = nn.Conv3d(in_channels, out_channels, 1, bias=False)
        self.time_gain = nn.Linear(time_channels, out_channels)
        for each in self.parameters():
            nn.init.zeros_(each)

    def forward(self, condition: Tensor, time: Tensor) -> Tensor:
        return self.conv_in(condition) * (1 + self.time_gain(time)[:, :, None, None, None])


class ResnetBlock(nn.Module):
    fused = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        time_channels: int,
        groups: int,
        dropout: float,
        planar: bool,
    ) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, in_channels)
        self.conv1 = convolution(in_channels, out_channels, planar)
        self.time_shift = nn.Linear(time_channels, out_channels)
        self.norm2 = nn.GroupNorm(groups, out_channels)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = convolution(out_channels, out_channels, planar)
        same_width = in_channels == out_channels
        self.shortcut = None if same_width else nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, parts: Sequence[Tensor], time: Tensor) -> Tensor:
        """The input is `parts` joined along the channels."""
        if self.fused and switch.runs_on(parts[0]):
            return self._with_kernels(parts, time)
        # Shift after the norm: with one channel a group, the norm would erase an earlier shift.
        shift = self.time_shift(time)
        fuses = is_tuned(parts[0], self.fused) and is_large(parts[0], self.conv1.out_channels)
        if fuses:
            parts = prepare(parts, self.conv1.out_channels)
            hidden = norm_act_conv(parts, self.norm1, self.conv1)
            residual = parts[0] if self.shortcut is None else pointwise(parts, self.shortcut)
        else:
            features = torch.cat(list(parts), dim=1) if len(parts) > 1 else parts[0]
            features = features.contiguous()
            hidden = self._convolve(F.silu(self.norm1(features)), self.conv1)
            residual = features if self.shortcut is None else self.shortcut(features)
        if fuses and not (self.training and self.dropout.p):
            return norm_act_conv([hidden], self.norm2, self.conv2, shift) + residual
        hidden = F.silu(self.norm2(hidden) + shift[:, :, None, None, None])
        return self._convolve(self.dropout(hidden), self.conv2) + residual

    def _with_kernels(self, parts: Sequence[Tensor], time: Tensor) -> Tensor:
        with torch.autocast(time.device.type, enabled=False):  # Its casts would outnumber its work.
            shift = self.time_shift(time.to(self.time_shift.weight.dtype))
        drops = self.training and self.dropout.p > 0
        seed = torch.randint(2**62, (1,), device=time.device) if drops else None
        return blocks.resnet(self, parts, shift, seed)

    def _convolve(self, features: Tensor, conv: nn.Conv3d) -> Tensor:
        return convolve(features, conv) if is_tuned(features, self.fused) else conv(features)


class SelfAttention(nn.Module):
    """Attention among all voxels of a volume."""

    def __init__(self, channels: int, head_dim: int, groups: int) -> None:
        super().__init__()
        self.heads = channels // head_dim if channels % head_dim == 0 else 1
        self.norm = nn.GroupNorm(groups, channels)
        # A key bias cancels in the softmax, so it would never get a gradient.
        self.to_qkv = nn.Linear(channels, 3 * channels, bias=False)
        self.to_out = nn.Linear(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.norm(features).flatten(2).transpose(1, 2)
        projected = self.to_qkv(tokens).unflatten(2, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return features + self.to_out(attended).transpose(1, 2).reshape(features.shape)


class Upsample(nn.Module):
    fused = True

    def __init__(self, channels: int, planar: bool) -> None:
        super().__init__()
        self.conv = convolution(channels, channels, planar)

    def forward(self, features: Tensor, size: torch.Size) -> Tensor:
        # The size comes from the skip connection, so odd sizes need no padding.
        if is_tuned(features, self.fused) and subpixel.pays_off(features):
            return subpixel.upsample_conv(features, self.conv, size)
        upsampled = F.interpolate(features, size=size, mode="nearest")
        return apply_convolution(self.conv, upsampled, self.fused)
