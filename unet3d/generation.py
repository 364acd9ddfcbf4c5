"""From noise to volumes on the model's own grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor

from unet3d.data.grid import to_hounsfield
from unet3d.denoiser import Denoiser
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.samplers import Sampler
from unet3d.errors import InputError
from unet3d.models.unet import UNet3DModel
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import Batch, Condition, Geometry, Sample, encoded_shape


@dataclass(frozen=True)
class Generation:
    """Settings that are checked once and then serve any number of samples."""

    unet: UNet3DModel
    scheduler: DDPMScheduler
    denoiser: Denoiser
    geometry: Geometry
    seed: int
    steps: int
    sampler: str
    guidance: float
    strength: float

    def __post_init__(self) -> None:
        conditioner = self.denoiser.conditioner
        if not 0 < self.strength <= 1:
            raise InputError(f"The strength is {self.strength}. Use a number above 0, up to 1.")
        if not 0 <= self.guidance <= 100:
            raise InputError(f"The guidance is {self.guidance}. Use a number from 0 to 100.")
        if self.guidance != 1 and not (conditioner.needs and conditioner.drop_probability):
            raise InputError(
                "Guidance needs a model that was trained with a mask, class or inpaint condition "
                "and a condition.drop_probability above 0. Leave it at 1."
            )
        self._solver()

    def _solver(self) -> Sampler:
        return Sampler(self.sampler, self.scheduler, self.steps, self.strength)

    @property
    def evaluations(self) -> int:
        return len(self._solver().timesteps)

    @torch.no_grad()
    def __call__(
        self, indices: Sequence[int], condition: Condition, on_step: Callable[[], object] = str
    ) -> list[Sample]:
        """With a "scan" in the condition, vary it, or only its "region" if there is one."""
        denoiser, space, device = self.denoiser, self.denoiser.space, self.unet.device
        condition = {key: value.to(device) for key, value in condition.items()}
        hints, solver = denoiser.hints(condition), self._solver()
        # CPU generators, so that a seed means the same noise on every device.
        generators = [torch_generator(self.seed, "sample", index) for index in indices]
        grid = encoded_shape(self.geometry.shape, space.factors)
        noisy = draw_noise((denoiser.channels, *grid), generators).to(device)
        source = space.encode(condition["scan"]) if "scan" in condition else None
        if source is not None and self.strength < 1:
            noisy = denoiser.objective.path(solver.timesteps[0], device).noisy(source, noisy)
        free = None
        if "region" in condition:
            free = F.max_pool3d(
                condition["region"].float(), [*space.factors], ceil_mode=True
            ).bool()

        def estimate_clean(noisy: Tensor, timestep: Tensor) -> Tensor:
            clean = denoiser.estimate(self.unet, noisy, timestep, hints, self.guidance)
            if source is not None and free is not None:
                volume = denoiser.split(clean)[0]
                volume.copy_(torch.where(free, volume, source))
            on_step()
            return clean

        was_training = self.unet.training
        self.unet.eval()
        try:
            return self._samples(solver.denoise(estimate_clean, noisy, generators), condition)
        finally:
            self.unet.train(was_training)

    def _samples(self, clean: Tensor, condition: Condition) -> list[Sample]:
        conditioner, shape = self.denoiser.conditioner, self.geometry.shape
        encoded, generated = self.denoiser.split(clean)
        voxels = self.denoiser.space.decode(encoded, shape).float().cpu().numpy()
        indices = conditioner.label_indices(generated, condition, shape)
        values = np.array(list(conditioner.vocabulary.labels.values()), np.uint16)
        labels = [None] * len(voxels) if indices is None else values[indices.cpu().numpy()]
        volumes = (to_hounsfield(each, self.geometry) for each in voxels)
        return [Sample(v.voxels, v.affine, each) for v, each in zip(volumes, labels, strict=True)]

    def like(self, index: int, example: Batch) -> Sample:
        """One sample under the condition of a real case, for previews and evaluation."""
        conditioner = self.denoiser.conditioner
        drawn = conditioner.draw(example, [torch_generator(self.seed, "condition", index)])
        return self([index], {key: drawn[key] for key in conditioner.needs})[0]
