"""Model, diffusion, space and geometry together: the thing that is trained, saved and sampled."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor, nn

from unet3d.data.grid import to_hounsfield
from unet3d.denoiser import Denoiser
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.objective import Objective
from unet3d.diffusion.samplers import Sampler
from unet3d.errors import InputError
from unet3d.models.unet import UNet3DModel
from unet3d.runtime.formats import check_version, read_record
from unet3d.runtime.seeding import torch_generator
from unet3d.spaces import make_space
from unet3d.structs import Batch, Geometry, Volume

FORMAT_VERSION = 1


class VolumePipeline(DiffusionPipeline):
    """Generate CT volumes in Hounsfield units.

    Args:
        unet: The denoiser.
        scheduler: The noise schedule and the target that `unet` was trained on.
        shape: Depth, height and width in voxels. By default, the size recorded in `unet`.
        spacing: Voxel size in mm, in the same order.
        window: The HU values that -1 and 1 stand for.
        space: What diffusion runs on: the `space` section of the config. By default, voxels.
        condition: What the model is told besides the noisy volume.
        sampler: The default sampler: `ddpm`, `ddim`, `dpm++` or `dpm++sde`.
        sampling_steps: The default number of sampling steps.
        times: How `loss` draws timesteps: `uniform` or `logit-normal`.
        min_snr: The cap of min-SNR weighting in `loss`, if it is used.
        trained_on: `phantoms` or `scans`, for the record in each sample's header.
        format_version: Version of the saved folder. Leave it unset.
    """

    unet: UNet3DModel
    scheduler: DDPMScheduler

    def __init__(
        self,
        unet: UNet3DModel,
        scheduler: DDPMScheduler,
        shape: list[int] | tuple[int, ...] | None = None,
        spacing: list[float] | tuple[float, ...] = (1.0, 1.0, 1.0),
        window: list[float] | tuple[float, ...] = (-1000.0, 1000.0),
        space: dict | None = None,
        condition: str = "none",
        sampler: str = "ddpm",
        sampling_steps: int = 1000,
        times: str = "uniform",
        min_snr: float | None = None,
        trained_on: str = "scans",
        format_version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__()
        check_version("The pipeline's model_index.json", format_version, FORMAT_VERSION)
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(
            unet=("unet3d", "UNet3DModel"),  # The public name, so that the module is free to move.
            shape=list(shape or unet.recorded_shape()),
            spacing=list(spacing),
            window=list(window),
            space=space or {"name": "voxel"},
            condition=condition,
            sampler=sampler,
            sampling_steps=sampling_steps,
            times=times,
            min_snr=min_snr,
            trained_on=trained_on,
            format_version=format_version,
        )
        self.denoiser = Denoiser(
            make_space(self.config["space"]), Objective(scheduler, times, min_snr)
        )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> Self:
        index = Path(pretrained_model_name_or_path) / "model_index.json"
        if index.is_file():
            # Before diffusers imports the classes that the file names.
            record = read_record(index, FORMAT_VERSION)
            if record.get("unet") != ["unet3d", "UNet3DModel"]:
                raise InputError(f"{index} does not describe a unet3d model.")
        return super().from_pretrained(pretrained_model_name_or_path, **kwargs)

    @property
    def geometry(self) -> Geometry:
        shape, spacing, window = (tuple(self.config[key]) for key in ("shape", "spacing", "window"))
        return Geometry(shape, spacing, window)

    def loss(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        levels: Tensor | None = None,
        network: nn.Module | None = None,
    ) -> Tensor:
        """Return one loss a volume. `network` stands in for `unet`, as a DDP wrapper does."""
        return self.denoiser.loss(network or self.unet, batch, generators, levels)

    @torch.no_grad()
    def sample(
        self,
        indices: int | Sequence[int] = 1,
        *,
        seed: int = 0,
        steps: int | None = None,
        sampler: str | None = None,
        on_step: Callable[[], object] | None = None,
    ) -> list[Volume]:
        """Generate one batch of int16 HU volumes, each a function of `seed` and its index.

        Args:
            indices: Which samples to generate. A count stands for `range(count)`.
            seed: Names the series of samples.
            steps: Model evaluations. By default, the number stored with the pipeline.
            sampler: By default, the one stored with the pipeline.
            on_step: Called after each model evaluation.
        """
        indices = range(indices) if isinstance(indices, int) else indices
        steps = self.config["sampling_steps"] if steps is None else steps
        solver = Sampler(sampler or self.config["sampler"], self.scheduler, steps)
        if not len(indices):
            return []

        def estimate_clean(noisy: Tensor, timestep: Tensor) -> Tensor:
            clean = self.denoiser.estimate(self.unet, noisy, timestep, {})
            if on_step is not None:
                on_step()
            return clean

        # CPU generators, so that a seed means the same noise on every device.
        generators = [torch_generator(seed, "sample", index) for index in indices]
        geometry, space = self.geometry, self.denoiser.space
        shape = (space.channels, *space.encoded_shape(geometry.shape))
        was_training = self.unet.training
        self.unet.eval()
        try:
            noise = draw_noise(shape, generators).to(self.unet.device)
            encoded = solver.denoise(estimate_clean, noise, generators)
        finally:
            self.unet.train(was_training)
        voxels = space.decode(encoded, geometry.shape).cpu().numpy()
        return [to_hounsfield(each, geometry) for each in voxels]

    __call__ = sample
