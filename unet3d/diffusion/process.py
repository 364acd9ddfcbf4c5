"""The forward process: how much noise each timestep holds, and what the network predicts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor

from unet3d.diffusion.schedules import TARGETS

# From a quantile in [0, 1) to a place on the schedule. Logit-normal: Esser et al. (2024).
TIMES: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda quantiles: quantiles,
    "logit-normal": lambda quantiles: torch.special.ndtri(quantiles).sigmoid(),
    "last": torch.ones_like,  # A plain regressor: one pass, from the condition alone.
}


@dataclass(frozen=True)
class ForwardProcess:
    """The coefficients at one batch's timesteps, each of the shape (batch, 1, 1, 1, 1).

    x_t    = alpha * x_0 + sigma * noise
    target = of_clean * x_0 + of_noise * noise
    """

    alpha: Tensor
    sigma: Tensor
    of_clean: Tensor
    of_noise: Tensor
    input_scale: Tensor  # The network is given x_t times this.

    def add_noise(self, clean: Tensor, noise: Tensor) -> Tensor:
        """A draw from q(x_t | x_0): Ho et al. (2020), equation 4."""
        return self.alpha * clean + self.sigma * noise

    def target(self, clean: Tensor, noise: Tensor) -> Tensor:
        return self.of_clean * clean + self.of_noise * noise

    @property
    def determinant(self) -> Tensor:
        return self.alpha * self.of_noise - self.sigma * self.of_clean

    def clean_estimate(self, prediction: Tensor, noisy: Tensor) -> Tensor:
        """Solve the equations of x_t and of the target for x_0."""
        return (self.of_noise * noisy - self.sigma * prediction) / self.determinant


class Objective:
    """The noise schedule, the prediction target, and how training draws and weights timesteps.

    Every target uses alpha² + sigma² = 1, so every sampler serves every target. Rectified flow
    differs from that only by a scale, which is applied to the network's input.
    """

    def __init__(
        self, scheduler: DDPMScheduler, times: str = "uniform", min_snr: float | None = None
    ) -> None:
        alpha, sigma = scheduler.alphas_cumprod.sqrt(), (1 - scheduler.alphas_cumprod).sqrt()
        one, zero = torch.ones_like(alpha), torch.zeros_like(alpha)
        of_clean, of_noise, input_scale = {
            TARGETS["noise"]: (zero, one, one),  # Ho et al. (2020)
            TARGETS["clean"]: (one, zero, one),
            TARGETS["v"]: (-sigma, alpha, one),  # Salimans and Ho (2022)
            TARGETS["flow"]: (-one, one, 1 / (alpha + sigma)),  # Liu et al. (2022)
        }[scheduler.config["prediction_type"]]
        self.is_regression = times == "last"
        if self.is_regression:  # The network then sees only its condition.
            input_scale = zero
        self._table = torch.stack([alpha, sigma, of_clean, of_noise, input_scale])
        self._times = TIMES[times]
        self._min_snr = min_snr

    @property
    def length(self) -> int:
        """How many timesteps the schedule has."""
        return self._table.shape[1]

    def process(self, timesteps: Tensor, device: torch.device) -> ForwardProcess:
        self._table = self._table.to(device)
        # Flattened, because indexing by a single number would wait for the device to give it.
        columns = self._table[:, timesteps.to(device).long().flatten()]
        return ForwardProcess(*columns.view(5, -1, 1, 1, 1, 1))

    def timesteps(self, quantiles: Tensor) -> Tensor:
        return (self._times(quantiles) * self.length).long().clamp(max=self.length - 1)

    def timestep_at(self, ratio: float) -> Tensor:
        """Return the timestep whose sigma / alpha is nearest to `ratio`, or a regressor's own."""
        if self.is_regression:
            return torch.tensor([self.length - 1])
        alpha, sigma = self._table[:2].cpu()
        return (torch.atan2(sigma, alpha) - math.atan(ratio)).abs().argmin()[None]

    def weights(self, process: ForwardProcess) -> Tensor:
        """Min-SNR (Hang et al., 2023): the clean volume's error weighs min(SNR, min_snr)."""
        if self._min_snr is None:
            return torch.ones_like(process.alpha).flatten()
        capped = torch.minimum(process.alpha**2, self._min_snr * process.sigma**2)
        return (capped / process.determinant**2).flatten()
