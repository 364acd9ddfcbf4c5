"""An autoencoder as the training loop sees it: with a loss, a preview and an export."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unet3d.data.grid import to_hounsfield
from unet3d.diffusion.noise import draw_noise
from unet3d.models.autoencoder import Autoencoder3D
from unet3d.spaces.latent import LatentSpace
from unet3d.spaces.padding import pad_to_multiple
from unet3d.structs import Batch, Geometry, Volume, encoded_shape


def reconstruct(space: LatentSpace, voxels: Tensor, geometry: Geometry) -> Volume:
    """The first volume of a batch, through the autoencoder and back."""
    encoded = space.encode(voxels[:1].to(space.autoencoder.device))
    return to_hounsfield(space.decode(encoded, geometry.shape)[0].cpu().numpy(), geometry)


def _mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


@dataclass(frozen=True)
class AutoencoderTrainee:
    network: Autoencoder3D
    geometry: Geometry
    edge_weight: float
    kl_weight: float
    tile: int

    def loss(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        levels: Tensor | None = None,
        network: nn.Module | None = None,
    ) -> Tensor:
        """The absolute error of the voxels and of their differences, which blur would shrink."""
        model = self.network
        voxels = pad_to_multiple(batch.voxels, model.compression)
        shape = (model.channels, *encoded_shape(voxels.shape[2:], model.compression))
        rebuilt, divergence = (network or model)(
            voxels, draw_noise(shape, generators).to(voxels.device)
        )
        error = rebuilt.float() - voxels
        edges = [_mean(error.diff(dim=axis).abs()) for axis in (2, 3, 4) if error.shape[axis] > 1]
        edge_error = torch.stack(edges).mean(0)
        return (
            _mean(error.abs()) + self.edge_weight * edge_error + self.kl_weight * _mean(divergence)
        )

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Volume:
        return reconstruct(LatentSpace(self.network, self.tile), example.voxels, self.geometry)

    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        self.network.save_pretrained(save_directory, **options)
