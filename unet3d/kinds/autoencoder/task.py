"""Training an autoencoder for latent diffusion: its task, its preview and its export."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unet3d.data.geometry.grid import on_grid
from unet3d.data.intensity import IntensityScale
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.spaces.base import Space
from unet3d.diffusion.spaces.padding import pad_to_multiple
from unet3d.models.network import Network
from unet3d.structs import Batch, Geometry, Volume, encoded_shape

Noised = tuple[Tensor, Tensor]  # The voxels, and the noise that samples their posterior.


def _mean_per_volume(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


@dataclass(frozen=True)
class Autoencoding:
    """The task of a variational autoencoder: reconstruct each volume from a sampled latent."""

    compression: Sequence[int]
    latent_channels: int
    edge_weight: float
    kl_weight: float

    def add_noise(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        quantiles: Tensor | None = None,
        training: bool = True,
    ) -> Noised:
        voxels = pad_to_multiple(batch.voxels, self.compression)
        shape = (self.latent_channels, *encoded_shape(voxels.shape[2:], self.compression))
        return voxels, draw_noise(shape, generators).to(voxels.device)

    def predict(self, network: Any, noised: Noised) -> tuple[Tensor, Tensor]:
        return network(*noised)

    def loss(self, prediction: tuple[Tensor, Tensor], noised: Noised) -> dict[str, Tensor]:
        """Return the L1 error of the voxels, the L1 error of the edges and the KL divergence.

        An edge is the difference between neighbouring voxels. Blur shrinks those differences, so
        the edge term penalises it. Each term has one value per volume.
        """
        reconstruction, divergence = prediction
        voxels, _ = noised
        error = reconstruction.float() - voxels
        axis_errors = []
        for axis in (2, 3, 4):
            if error.shape[axis] > 1:
                axis_errors.append(_mean_per_volume(error.diff(dim=axis).abs()))
        edge_error = torch.stack(axis_errors).mean(0)
        return {
            "voxels": _mean_per_volume(error.abs()),
            "edges": self.edge_weight * edge_error,
            "kl": self.kl_weight * _mean_per_volume(divergence),
        }


@dataclass
class AutoencoderExport:
    space: Space
    geometry: Geometry
    scale: IntensityScale
    guide: Network | None = None

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Volume:
        """Encode and decode the example."""
        encoded = self.space.encode(example.voxels[:1].to(self.space.autoencoder.device))
        decoded = self.space.decode(encoded, self.geometry.shape)[0].cpu().numpy()
        return on_grid(self.scale.denormalise(decoded), self.geometry)

    def note_step(self, step: int, copies: bool) -> None:
        """Do nothing. An autoencoder is not sampled from, so its export records no step."""

    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        self.space.autoencoder.save_pretrained(save_directory, **options)
