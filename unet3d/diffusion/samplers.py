"""Run one of diffusers' schedulers from noise to a clean volume."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler
from torch import Tensor

from unet3d.errors import InputError

SAMPLERS: dict[str, Any] = {
    "ddpm": DDPMScheduler,
    "ddim": DDIMScheduler,
    "dpm++": DPMSolverMultistepScheduler,
}
_SCHEDULE_KEYS = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")


def make_sampler(name: str, trained: DDPMScheduler, steps: int) -> Any:
    """A scheduler on the training schedule that is fed estimates of the clean volume.

    Feeding estimates lets the caller clip them in the same way for every sampler.
    """
    if name not in SAMPLERS:
        raise InputError(f"Unknown sampler {name!r}. Use {', '.join(SAMPLERS)}.")
    count = trained.config["num_train_timesteps"]
    if not 1 <= steps <= count:
        raise InputError(f"Cannot sample in {steps} steps. Use 1 to {count}.")
    settings = {key: trained.config[key] for key in _SCHEDULE_KEYS}
    if name != "dpm++":
        settings["clip_sample"] = False
    # "trailing" starts at the last timestep, the only one that is close to pure noise.
    sampler = SAMPLERS[name](prediction_type="sample", timestep_spacing="trailing", **settings)
    sampler.set_timesteps(steps)
    if len(sampler.timesteps) > steps:  # Rounding in diffusers can append a timestep of -1.
        timesteps = sampler.timesteps[:steps]
        if name == "dpm++":
            sampler.set_timesteps(timesteps=timesteps.tolist())
        sampler.timesteps = timesteps
    return sampler


def denoise(
    sampler: Any,
    estimate_clean: Callable[[Tensor, Tensor], Tensor],
    noisy: Tensor,
    generators: Sequence[torch.Generator],
) -> Tensor:
    """Return the last estimate, which unlike a scheduler's last state holds no residual noise."""
    for timestep in sampler.timesteps[:-1]:
        clean = estimate_clean(noisy, timestep)
        noisy = sampler.step(clean, timestep, noisy, generator=list(generators)).prev_sample
    return estimate_clean(noisy, sampler.timesteps[-1])
