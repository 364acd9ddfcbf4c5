"""KL autoencoders: our own, and a wrapper that gives MONAI's the same interface."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

from unet3d.models.cpu_kernels import Conv3d, call_onednn
from unet3d.models.kernels import blocks, switch
from unet3d.models.layers import convolution
from unet3d.models.network import Network
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version

FORMAT_VERSION = 1
_FIRST_LOG_VARIANCE = -8.0
_NORM_EPS = 1e-2


class _ToChannels(nn.Module):
    def __init__(self, stride: Sequence[int]) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        for axis in (2, 1, 0):
            features = features.unflatten(2 + axis, (-1, self.stride[axis]))
        return features.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)


class _ToSpace(_ToChannels):
    def forward(self, features: Tensor) -> Tensor:
        blocks = features.unflatten(1, (-1, *self.stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
        return blocks.flatten(6, 7).flatten(4, 5).flatten(2, 3)


class _Residual(nn.Module):
    """Normalises each position over its channels. GroupNorm would tie a voxel to its whole tile."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (convolution(width, width, planar=False) for _ in range(2))
        for each in self.conv2.parameters():
            nn.init.zeros_(each)

    def forward(self, features: Tensor) -> Tensor:
        if switch.runs_on(features):
            return blocks.local_resnet(self, features, _NORM_EPS)
        scale = (features.float().square().mean(dim=1, keepdim=True) + _NORM_EPS).rsqrt()
        hidden = call_onednn(self.conv1, F.silu(features * scale.to(features.dtype)))
        return features + call_onednn(self.conv2, F.silu(hidden))


class Autoencoder3D(Network):
    """Every layer is local, so a tile with enough margin gives what the whole volume gives.

    Args:
        factors: The compression of depth, height and width, each a power of 2.
        widths: Channels after each halving: as many as the largest factor needs.
        latent_channels: Channels of the latent.
        layers_per_block: Residual blocks at each width.
        window: The HU values that -1 and 1 stood for in training.
        format_version: Version of the saved config and weight names. Leave it unset.
        intensity: The `data.intensity` section that it was trained with. By default, linear.
    """

    width_first = False
    has_kernels = True

    @register_to_config
    def __init__(
        self,
        factors: Sequence[int] = (4, 4, 4),
        widths: Sequence[int] = (32, 64),
        latent_channels: int = 4,
        layers_per_block: int = 1,
        window: Sequence[float] | None = None,
        format_version: int = FORMAT_VERSION,
        intensity: dict | None = None,
    ) -> None:
        super().__init__()
        check_version("The autoencoder's config.json", format_version, FORMAT_VERSION)
        self.compression, self.channels, self.is_local = tuple(factors), latent_channels, True
        self.encoder, self.decoder = nn.Sequential(), nn.Sequential()
        for level, (outer, width) in enumerate(zip((1, *widths), widths, strict=False)):
            # An axis with less compression has thicker voxels, so it is halved last.
            stride = [2 if each >= 2 ** (len(widths) - level) else 1 for each in factors]
            folded, layers = outer * math.prod(stride), range(layers_per_block)
            kernel = 1 if level else 3
            down = [_ToChannels(stride), Conv3d(folded, width, kernel, padding=kernel // 2)]
            up = [Conv3d(width, folded, kernel, padding=kernel // 2), _ToSpace(stride)]
            self.encoder.extend([*down, *(_Residual(width) for _ in layers)])
            self.decoder = nn.Sequential(*(_Residual(width) for _ in layers), *up, *self.decoder)
        self.conv_out = nn.Conv3d(widths[-1], 2 * latent_channels, 1)
        self.conv_in = convolution(latent_channels, widths[-1], planar=False)

    def _moments(self, voxels: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.conv_out(self.encoder(voxels)).float().chunk(2, dim=1)
        return mean, (log_variance + _FIRST_LOG_VARIANCE).clamp(-30, 10)

    def encode(self, voxels: Tensor) -> Tensor:
        """The posterior's mean. Each side must be a multiple of its factor."""
        return self._moments(voxels)[0]

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.conv_in(latents))

    def input_layers(self) -> list[nn.Module]:
        return [self.conv_in]

    def output_layers(self) -> list[nn.Module]:
        return [self.conv_out]

    def forward(self, voxels: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The reconstruction from a posterior sample, and each latent value's KL divergence."""
        mean, log_variance = self._moments(voxels)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
        return self.decode(mean + (log_variance / 2).exp() * noise), divergence


class MonaiAutoencoder(ModelMixin, ConfigMixin):
    """MONAI's `AutoencoderKL`, with the range of values that it was trained on."""

    # MONAI keeps a RAS volume as (width, height, depth).
    width_first = True

    @register_to_config
    def __init__(
        self,
        arguments: dict[str, Any],
        value_range: Sequence[float] = (0.0, 1.0),
        format_version: int = FORMAT_VERSION,
    ) -> None:
        from monai.networks.blocks import SpatialAttentionBlock
        from monai.networks.nets import AutoencoderKL

        super().__init__()
        check_version("The autoencoder's config.json", format_version, FORMAT_VERSION)
        sizes = [arguments.get(key, 1) for key in ("spatial_dims", "in_channels", "out_channels")]
        if sizes != [3, 1, 1]:
            raise InputError(f"spatial_dims, in_channels and out_channels are {sizes}, not 3, 1, 1")
        self.model = AutoencoderKL(**arguments)
        self.compression = (2 ** (len(self.model.encoder.channels) - 1),) * 3
        self.channels = self.model.latent_channels
        self.is_local = not any(isinstance(each, SpatialAttentionBlock) for each in self.modules())
        self._middle, self._half = sum(value_range) / 2, (value_range[1] - value_range[0]) / 2

    def encode(self, voxels: Tensor) -> Tensor:
        return self.model.encode(voxels * self._half + self._middle)[0]

    def decode(self, latents: Tensor) -> Tensor:
        return (self.model.decode(latents) - self._middle) / self._half
