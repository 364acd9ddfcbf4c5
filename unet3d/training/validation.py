"""Validation loss and previews. Every rank takes a share and joins the one closing sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from PIL import Image

from unet3d.data.cache import CachedCase
from unet3d.data.grid import centred_affine
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.devices import autocast
from unet3d.runtime.group import sum_over_ranks
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.runtime.seeding import torch_generator
from unet3d.sampling.montage import montage
from unet3d.structs import Batch, Volume
from unet3d.training.parallel import Replicated

_NOISE_LEVELS = (0.125, 0.375, 0.625, 0.875)


@dataclass(frozen=True)
class Validator:
    pipeline: VolumePipeline
    parallel: Replicated
    cases: Sequence[CachedCase]
    seed: int
    precision: str
    preview_count: int
    preview_steps: int
    placement: Placement
    heartbeat: Heartbeat

    def loss(self) -> float | None:
        """The mean loss over the held-out cases, if any, on the same noise every time."""
        if not self.cases:
            return None
        self.heartbeat.beat("validate")
        with self.parallel.ready_to_run(self.pipeline.unet), torch.no_grad():
            return self._mean_loss()

    def preview(self) -> Image.Image:
        """A montage of the same few samples every time."""
        self.heartbeat.beat("preview")
        with self.parallel.ready_to_run(self.pipeline.unet):
            return self._montage()

    def _mean_loss(self) -> float:
        device = self.parallel.device
        items = list(product(self.cases, _NOISE_LEVELS))
        losses = torch.zeros(len(items), device=device)
        for index in self.placement.share(len(items)):
            cached, level = items[index]
            self.heartbeat.beat("validate", cached.describe())
            batch = Batch(torch.from_numpy(cached.load())[None], (cached.name,), (index,))
            generator = torch_generator(self.seed, "validation", cached.name, str(level))
            with autocast(device, self.precision):
                loss = self.pipeline.loss(batch.to(device), [generator], torch.tensor([level]))
            losses[index] = loss.item()
        self.heartbeat.beat("validate")
        return sum_over_ranks(losses).mean().item()

    def _montage(self) -> Image.Image:
        device, geometry = self.parallel.device, self.pipeline.geometry
        volumes = torch.zeros(self.preview_count, 1, *geometry.shape, device=device)
        for index in self.placement.share(self.preview_count):
            with autocast(device, self.precision):
                (volume,) = self.pipeline.sample(
                    [index],
                    seed=self.seed,
                    steps=self.preview_steps,
                    on_step=lambda: self.heartbeat.beat("preview"),
                )
            volumes[index] = torch.from_numpy(volume.voxels.astype(np.float32))
        affine = centred_affine(geometry.shape, geometry.spacing)
        gathered = sum_over_ranks(volumes).cpu().numpy()
        return montage([Volume(voxels, affine) for voxels in gathered], geometry.window)
