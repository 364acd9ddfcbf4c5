"""Discrete-time Gaussian diffusion on a `DDPMScheduler`'s noise schedule."""

from collections.abc import Sequence

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor

from unet3d.diffusion.noise import draw_noise

TARGETS = {"noise": "epsilon", "clean": "sample", "v": "v_prediction"}
SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}


def make_scheduler(timesteps: int, schedule: str, target: str) -> DDPMScheduler:
    return DDPMScheduler(
        timesteps, beta_schedule=SCHEDULES[schedule], prediction_type=TARGETS[target]
    )


class GaussianDiffusion:
    """noisy = signal * clean + sigma * noise, with signal² + sigma² = 1."""

    def __init__(self, scheduler: DDPMScheduler) -> None:
        self._power = scheduler.alphas_cumprod
        self._target = scheduler.config["prediction_type"]

    def _scales(self, timesteps: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        self._power = self._power.to(device)
        power = self._power[timesteps.to(device).long()].view(-1, 1, 1, 1, 1)
        return power.sqrt(), (1 - power).sqrt()

    def corrupt(
        self, clean: Tensor, generators: Sequence[torch.Generator], levels: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the noisy volumes, their timesteps and what the model should predict.

        `levels` in [0, 1) picks each volume's place on the schedule. It is random by default.
        """
        if levels is None:
            levels = torch.cat([torch.rand(1, generator=g, device=g.device) for g in generators])
        count = len(self._power)
        timesteps = (levels.to(clean.device) * count).long().clamp(max=count - 1)
        noise = draw_noise(clean.shape[1:], generators).to(clean.device)
        signal, sigma = self._scales(timesteps, clean.device)
        target = clean if self._target == TARGETS["clean"] else noise
        if self._target == TARGETS["v"]:
            target = signal * noise - sigma * clean
        return signal * clean + sigma * noise, timesteps, target

    def clean_estimate(self, prediction: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self._scales(timesteps, noisy.device)
        if self._target == TARGETS["noise"]:
            return (noisy - sigma * prediction) / signal
        if self._target == TARGETS["v"]:
            return signal * noisy - sigma * prediction
        return prediction
