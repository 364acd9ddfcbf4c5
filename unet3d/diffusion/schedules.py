"""Noise schedules, each stored as a `DDPMScheduler` with the same signal-to-noise ratios."""

import math

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor

TARGETS = {"noise": "epsilon", "clean": "sample", "v": "v_prediction", "flow": "flow_prediction"}
SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2", "straight": None}
# Volumes of up to this size need no shift.
_UNSHIFTED_VOXELS = 16_384


def shift_for(voxels: int) -> float:
    """Return the schedule's default shift for a volume of this many voxels.

    Averaging n voxels divides their noise by √n, so anatomy needs that much more noise to vanish.
    """
    return max(math.sqrt(voxels / _UNSHIFTED_VOXELS), 1.0)


def betas_of(alphas_cumprod: Tensor) -> list[float]:
    """Return the betas for which the running product of 1 - beta is `alphas_cumprod`."""
    alphas_cumprod = alphas_cumprod.double()
    return (
        1 - alphas_cumprod / torch.cat([alphas_cumprod.new_ones(1), alphas_cumprod[:-1]])
    ).tolist()


def make_scheduler(
    timesteps: int, schedule: str, target: str, zero_terminal_snr: bool = False, shift: float = 1.0
) -> DDPMScheduler:
    times = torch.arange(1, timesteps + 1, dtype=torch.float64) / timesteps
    if SCHEDULES[schedule] is None:  # Rectified flow: (1 - t) * clean + t * noise.
        alphas_cumprod = (1 - times) ** 2 / ((1 - times) ** 2 + times**2)
    else:
        named = DDPMScheduler(
            timesteps,
            beta_schedule=SCHEDULES[schedule],
            prediction_type=TARGETS[target],
            rescale_betas_zero_snr=zero_terminal_snr,
        )
        if shift == 1:
            return named
        alphas_cumprod = named.alphas_cumprod.double()
    # Our own rule. The constant shift of Hoogeboom et al. (2023) would drown CT's own noise.
    alphas_cumprod = alphas_cumprod / (alphas_cumprod + (1 - alphas_cumprod) * shift ** (2 * times))
    return DDPMScheduler(
        timesteps, trained_betas=betas_of(alphas_cumprod), prediction_type=TARGETS[target]
    )
