"""The parts of a run with `train.part=autoencoder`."""

from functools import cached_property
from typing import Any

import torch

from unet3d.config.build.diffusion import Blueprint
from unet3d.config.build.spaces import new_autoencoder
from unet3d.config.data import preprocessing
from unet3d.diffusion.spaces.base import Space
from unet3d.diffusion.spaces.latent import LatentSpace
from unet3d.kinds.autoencoder.task import AutoencoderExport, Autoencoding
from unet3d.models.network import Network
from unet3d.structs import Batch
from unet3d.training.state import Export, Task, total_loss


class AutoencoderBlueprint(Blueprint):
    patch_key = "autoencoder.patch"
    width_key = "autoencoder.widths"
    method = "an autoencoder"
    samples = False

    @cached_property
    def space(self) -> Space:
        return Space()

    @property
    def patch(self) -> list[int]:
        return list(map(min, self.config.autoencoder.patch, self.config.data.shape))

    def condition_settings(self) -> dict[str, Any]:
        return {"name": "none"}

    def network(self) -> Network:
        return new_autoencoder(self.config)

    def export(self, network: Any) -> Export:
        settings = preprocessing(self.config.data)
        space = LatentSpace(network, self.config.space.tile)
        return AutoencoderExport(space, self.cases.geometry(settings), settings.scale)

    def task(self, network: Any) -> Task:
        settings = self.config.autoencoder
        return Autoencoding(
            network.compression, network.channels, settings.edge_weight, settings.kl_weight
        )

    def trial_loss(self, network: Any) -> torch.Tensor:
        size = self.config.train.batch_size
        batch = Batch(torch.zeros(size, 1, *self.patch), (), ())
        return total_loss(self.task(network), network, batch, [torch.Generator()] * size).mean()

    def preview_space(self) -> Space:
        return LatentSpace(self.network(), self.config.space.tile)
