"""A diffusion UNet that mixes in-plane and volumetric levels."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from unet3d.models.blocks import Call, DownBlock, Layer, LayerSettings, UpBlock
from unet3d.models.fused import is_large, norm_act_conv, prepare
from unet3d.models.inference import cast_once
from unet3d.models.kernels import blocks, switch
from unet3d.models.layers import (
    ConditionSkip,
    ResnetBlock,
    TimestepEmbedding,
    Upsample,
    apply_convolution,
    convolution,
    is_tuned,
)
from unet3d.models.layout import BlockKind, read_layout
from unet3d.models.network import ChannelAxes, Network, NetworkOutput
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version
from unet3d.structs import Channels, Shape

FORMAT_VERSION = 1
_PARTS = ("weight", "bias")
_LAST_LAYERS = ("conv2", "to_out", "conv_out", "time_gate")


def _call(layer: nn.Module, *arguments: object) -> Tensor:
    """`torch.compile` cannot trace `operator.call`."""
    return layer(*arguments)


class UNet3DModel(Network):
    """Denoise volumes of shape (batch, channel, depth, height, width), of any size.

    Args:
        sample_size: Height and width of the training volumes. A record, not a limit.
        sample_depth: Depth of the training volumes. A record, not a limit.
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        layers_per_block: ResNet blocks in a down block. An up block has one more.
        block_out_channels: Width of each level, finest first.
        down_block_types: `[Attn]DownBlock2D` halves height and width, `[Attn]DownBlock3D` depth
            too. The last block does not resample.
        up_block_types: `[Attn]UpBlock2D` or `[Attn]UpBlock3D`, coarsest first. Their resampling
            must mirror that of the down blocks. The last block does not resample.
        norm_num_groups: GroupNorm groups. Must divide every width.
        dropout: Dropout probability in the ResNet blocks.
        attention_head_dim: Channels a head. A width that it does not divide gets one head.
        planar_kernels: Give 2D blocks 1x3x3 kernels instead of 3x3x3.
        label_channels: Length of the vector that `forward` takes as `labels`.
        zero_init: Start the last layer of every residual branch, and of the model, at zero.
        input_skip: Add each of the first `out_channels` inputs to its output, times a learnt
            function of the timestep, so that the blocks need not carry the noise through.
            Further inputs get a linear path to the output too.
        format_version: Version of the saved config and weight names. Leave it unset.
        predicted_channels: How many of the last outputs have no input that matches them.
    """

    _supports_gradient_checkpointing = True
    _repeated_blocks = ["Layer", "Upsample"]
    has_kernels = True

    @register_to_config
    def __init__(
        self,
        sample_size: int | Sequence[int] | None = None,
        sample_depth: int | None = None,
        in_channels: int = 1,
        out_channels: int = 1,
        layers_per_block: int = 2,
        block_out_channels: Sequence[int] = (32, 64, 128),
        down_block_types: Sequence[str] = ("DownBlock3D", "DownBlock3D", "DownBlock3D"),
        up_block_types: Sequence[str] = ("UpBlock3D", "UpBlock3D", "UpBlock3D"),
        norm_num_groups: int = 32,
        dropout: float = 0.0,
        attention_head_dim: int = 64,
        planar_kernels: bool = False,
        label_channels: int = 0,
        zero_init: bool = False,
        input_skip: bool = False,
        format_version: int = FORMAT_VERSION,
        predicted_channels: int = 0,
    ) -> None:
        super().__init__()
        check_version("The model's config.json", format_version, FORMAT_VERSION)
        if layers_per_block < 1:
            raise InputError(f"layers_per_block is {layers_per_block}. Use 1 or more.")
        down_kinds, up_kinds = read_layout(
            down_block_types, up_block_types, block_out_channels, norm_num_groups
        )
        width = block_out_channels[0]
        last_level = len(block_out_channels) - 1
        settings = LayerSettings(
            4 * width, norm_num_groups, dropout, attention_head_dim, planar_kernels
        )
        self.gradient_checkpointing = False
        self._checkpoint_levels: int | None = None
        self._fused = True
        self.time_embedding = TimestepEmbedding(
            max(width // 2, 1), settings.time_channels, label_channels
        )
        self.conv_in = convolution(in_channels, width, planar=False)

        skip_widths = [width]
        self.down_blocks = nn.ModuleList()
        for level, (kind, out) in enumerate(zip(down_kinds, block_out_channels, strict=True)):
            resample = level < last_level
            in_widths = [width] + [out] * (layers_per_block - 1)
            self.down_blocks.append(DownBlock(in_widths, out, kind, settings, resample))
            skip_widths += [out] * (layers_per_block + resample)
            width = out

        self.mid_block = nn.ModuleList(
            Layer(width, width, BlockKind(attention, planar=False), settings)
            for attention in (True, False)
        )

        self.up_blocks = nn.ModuleList()
        for level, (kind, out) in enumerate(zip(up_kinds, block_out_channels[::-1], strict=True)):
            in_widths = [each + skip_widths.pop() for each in [width] + [out] * layers_per_block]
            self.up_blocks.append(UpBlock(in_widths, out, kind, settings, level < last_level))
            width = out

        self.norm_out = nn.GroupNorm(norm_num_groups, width)
        self.conv_out = convolution(width, out_channels, planar=False)
        noised = out_channels - predicted_channels
        self.time_gate = nn.Linear(settings.time_channels, noised) if input_skip else None
        self.condition_skip = None
        if input_skip and in_channels > noised:
            given = in_channels - noised
            self.condition_skip = ConditionSkip(given, out_channels, settings.time_channels)
        if zero_init:
            for name, parameter in self.named_parameters():
                if name.split(".")[-2] in _LAST_LAYERS:
                    nn.init.zeros_(parameter)

    def forward(  # type: ignore[override]
        self,
        sample: Tensor,
        timestep: Tensor | float,
        labels: Tensor | None = None,
        return_dict: bool = True,
    ) -> NetworkOutput | tuple[Tensor]:
        """`timestep` is one number, or one for each volume. `labels` are zeros by default."""
        if sample.ndim != 5 or sample.shape[1] != self.conv_in.in_channels:
            raise InputError(
                f"Expected a tensor of shape (batch, {self.conv_in.in_channels}, depth, height, "
                f"width), found {tuple(sample.shape)}."
            )
        sample = sample.to(self.norm_out.weight.dtype)
        timesteps = torch.as_tensor(timestep, device=sample.device).reshape(-1)
        time = self.time_embedding(timesteps.expand(len(sample)), labels)

        width, last_level = self.conv_in.out_channels, len(self.down_blocks) - 1
        tuned = is_tuned(sample, self._fused)
        with_kernels = tuned and switch.runs_on(sample)
        if with_kernels and torch.compiler.is_compiling():
            torch._dynamo.mark_static(sample)  # Inductor fails on channels-last of unknown size.
        skips = [apply_convolution(self.conv_in, sample, self._fused)]
        if with_kernels:
            time = time.to(sample.dtype)  # Once, and not in every block.
        elif tuned:
            skips = prepare(skips, width)
        for level, block in enumerate(self.down_blocks):
            skips += block(skips[-1], time, self._caller(level))
        features = skips[-1]
        for layer in self.mid_block:
            features = self._caller(last_level)(layer, features, time)
        for level, block in enumerate(self.up_blocks):
            features = block(features, time, skips, self._caller(last_level - level))

        if with_kernels:
            output = blocks.head(features, self.norm_out, self.conv_out).contiguous()
        elif tuned and is_large(features, width):
            output = norm_act_conv([features], self.norm_out, self.conv_out).contiguous()
        else:
            output = apply_convolution(self.conv_out, F.silu(self.norm_out(features)), tuned)
        if self.time_gate is not None:
            gate = self.time_gate(time)[:, :, None, None, None]
            carried, noised = gate * sample[:, : gate.shape[1]], gate.shape[1]
            if others := output.shape[1] - noised:
                carried = F.pad(carried, (0,) * 7 + (others,))
            output = output + carried
            if self.condition_skip is not None:
                output = output + self.condition_skip(sample[:, noised:], time)
        return NetworkOutput(sample=output) if return_dict else (output,)

    def input_layers(self) -> list[nn.Module]:
        shifts = [each.time_shift for each in self.modules() if isinstance(each, ResnetBlock)]
        return list(filter(None, [self.conv_in, self.time_embedding, *shifts, self.condition_skip]))

    def output_layers(self) -> list[nn.Module]:
        return list(filter(None, [self.conv_out, self.time_gate]))

    def channel_axes(self, channels: Channels) -> ChannelAxes:
        by_output = ("conv_out", "condition_skip.time_gain")
        noised = channels.outputs[: len(channels.generated)]
        return {
            "conv_in.weight": (None, channels.inputs),
            "time_embedding.labels.weight": (None, channels.vector),
            **{f"{layer}.{part}": (channels.outputs,) for layer in by_output for part in _PARTS},
            **{f"time_gate.{part}": (noised,) for part in _PARTS},
            "condition_skip.conv_in.weight": (channels.outputs, channels.spatial),
        }

    @classmethod
    def size_arguments(cls, channels: Channels, shape: Shape) -> dict[str, Any]:
        depth, height, width = shape
        return {
            "in_channels": len(channels.inputs),
            "out_channels": len(channels.outputs),
            "label_channels": len(channels.vector),
            **({"predicted_channels": len(channels.predicted)} if channels.predicted else {}),
            "sample_depth": depth,
            "sample_size": height if height == width else [height, width],
        }

    def vector_length(self) -> int:
        return self.config["label_channels"]

    def for_sampling(self) -> Self:
        return cast_once(self)

    def checkpoint_blocks(self, levels: int | None = None) -> None:
        self.enable_gradient_checkpointing(levels=levels)

    def set_fused(self, fused: bool) -> None:
        """Choose between the fused layers, the default, and plain torch modules.

        Both compute the same function from the same weights. Use the plain ones for second
        derivatives, and for hooks or adapters on single convolutions and norms.
        """
        self._fused = fused
        for module in self.modules():
            if isinstance(module, ResnetBlock | Upsample | DownBlock):
                module.fused = fused

    def enable_gradient_checkpointing(
        self, gradient_checkpointing_func: Call | None = None, levels: int | None = None
    ) -> None:
        """Recompute activations in the backward pass, in all levels or in the finest `levels`."""
        super().enable_gradient_checkpointing(gradient_checkpointing_func)
        self._checkpoint_levels = levels

    def recorded_shape(self) -> Shape:
        """The depth, height and width that `sample_depth` and `sample_size` give."""
        depth, size = self.config["sample_depth"], self.config["sample_size"]
        if depth is None or size is None:
            raise InputError("The model has no sample_depth or sample_size. Pass `shape`.")
        return (depth, size, size) if isinstance(size, int) else (depth, size[0], size[1])

    def _caller(self, level: int) -> Call:
        chosen = self._checkpoint_levels is None or level < self._checkpoint_levels
        if self.gradient_checkpointing and chosen and torch.is_grad_enabled():
            return self._gradient_checkpointing_func
        return _call
