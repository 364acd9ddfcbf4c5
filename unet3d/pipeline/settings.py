"""How to sample: settings that are checked once, and then serve any number of samples."""

from dataclasses import dataclass

from diffusers.schedulers.scheduling_ddpm import DDPMScheduler

from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.samplers import Sampler
from unet3d.runtime.errors import InputError


@dataclass(frozen=True)
class SamplingSettings:
    seed: int | str
    steps: int
    sampler: str
    placement: str  # Where the steps fall on the schedule.
    guidance: float
    autoguidance: float
    strength: float

    def new_sampler(self, trained: DDPMScheduler) -> Sampler:
        """A multistep sampler remembers its last estimates, so each batch needs its own."""
        return Sampler(self.sampler, trained, self.steps, self.strength, self.placement)

    def check(self, denoiser: Denoiser, trained: DDPMScheduler, has_guide: bool) -> None:
        if not 0 < self.strength <= 1:
            raise InputError(f"The strength is {self.strength}. Use a number above 0, up to 1.")
        if not 0 <= self.guidance <= 100:
            raise InputError(f"The guidance is {self.guidance}. Use a number from 0 to 100.")
        if self.guidance != 1 and not (denoiser.conditioner.needs and denoiser.drop_probability):
            raise InputError(
                "Guidance needs a model that was trained with a condition such as a mask, "
                "and a condition.drop_probability above 0. Leave it at 1."
            )
        if not 1 <= self.autoguidance <= 100:
            raise InputError(
                f"The autoguidance is {self.autoguidance}. Use a number from 1 to 100."
            )
        if self.autoguidance != 1 and not has_guide:
            raise InputError(
                "Autoguidance needs a model from the second half of a run that had "
                "diffusion.autoguidance above 1. Leave it at 1."
            )
        self.new_sampler(trained)  # It checks its own name and number of steps.
