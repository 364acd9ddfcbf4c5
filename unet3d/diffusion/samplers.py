"""One step of the reverse process, by one of diffusers' schedulers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler, DDPMSchedulerOutput
from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler
from torch import Tensor

from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.schedules import betas_of
from unet3d.runtime.devices import send
from unet3d.runtime.errors import InputError


class _Ancestral(DDPMScheduler):
    """DDPM's step, with its noise passed in. diffusers' own draws it, which waits for the GPU."""

    def step(
        self, clean: Tensor, timestep: Tensor, noisy: Tensor, variance_noise: Tensor
    ) -> DDPMSchedulerOutput:
        """A draw from the posterior q(x_s | x_t, x_0): Ho et al. (2020), equation 7."""
        now, following = self.alphas_cumprod[timestep], self.alphas_cumprod[timestep - 1]
        alpha = now / following
        of_clean = following**0.5 * (1 - alpha) / (1 - now)
        of_noisy = alpha**0.5 * (1 - following) / (1 - now)
        variance = ((1 - following) / (1 - now) * (1 - alpha)).clamp(min=1e-20)
        mean = of_clean * clean + of_noisy * noisy
        return DDPMSchedulerOutput(mean + variance**0.5 * variance_noise)


SAMPLERS: dict[str, Callable[..., Any]] = {
    "ddpm": _Ancestral,
    "ddim": partial(DDIMScheduler, clip_sample=False),  # Song et al. (2020)
    "dpm++": DPMSolverMultistepScheduler,  # Lu et al. (2022)
    "dpm++sde": partial(DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++"),
}
_STOCHASTIC = ("ddpm", "dpm++sde")
_FIXED_OPTIONS = {
    "variance_type": "fixed_small",
    "solver_order": 2,
    "solver_type": "midpoint",
    **dict.fromkeys(("thresholding", "use_lu_lambdas", "use_karras_sigmas"), False),
    **dict.fromkeys(("use_exponential_sigmas", "use_beta_sigmas", "use_flow_sigmas"), False),
}
_LEAST_ALPHA_CUMPROD = 2.0**-24  # DPM-Solver takes its logarithm.
_CROWDING = 2.0
_NEARLY_NOISE = 0.98  # Of the schedule. Above it, the noise grows without bound.


def choose_timesteps(count: int, steps: int) -> Tensor:
    """Return `steps` timesteps that fall from `count - 1`, closer together at low noise.

    Soft tissues differ by a few percent of the window, so they form late, where even steps are few.
    """
    ranks = torch.arange(1, steps + 1, dtype=torch.float64)
    return (ranks - 1 + (count - steps) * (ranks / steps) ** _CROWDING).round().long().flip(0)


def karras_timesteps(alphas_cumprod: Tensor, steps: int) -> Tensor:
    """Return the last timestep, then even steps in (sigma / alpha)^(1/7) (Karras et al., 2022).

    More of them fall at high noise, where a sample's anatomy is chosen, so samples vary more.
    """
    count, ranks = len(alphas_cumprod), torch.arange(steps)
    roots = (1 / alphas_cumprod.double() - 1) ** (1 / 14)
    wanted = torch.linspace(roots[0], roots[int(_NEARLY_NOISE * count)], steps - 1)
    rising = torch.cat([torch.searchsorted(roots, wanted.double()), torch.tensor([count - 1])])
    # Where two fall on one timestep, move them apart.
    return ((rising - ranks).cummax(0).values.clamp(max=count - steps) + ranks).flip(0)


PLACEMENTS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "quadratic": lambda alphas_cumprod, steps: choose_timesteps(len(alphas_cumprod), steps),
    "karras": karras_timesteps,
}


class Sampler:
    """Steps from x_t to the next timestep. It takes estimates of x_0, which a caller may edit."""

    def __init__(
        self,
        name: str,
        trained: DDPMScheduler,
        steps: int,
        strength: float = 1.0,
        placement: str = "quadratic",
    ) -> None:
        """A `strength` below 1 starts that far up the schedule."""
        if name not in SAMPLERS:
            raise InputError(f"Unknown sampler {name!r}. Use {', '.join(SAMPLERS)}.")
        count = trained.config["num_train_timesteps"]
        if not 1 <= steps <= count:
            raise InputError(f"Cannot sample in {steps} steps. Use 1 to {count}.")
        count = max(round(count * strength), 1)
        steps = min(steps, count)
        self.timesteps = PLACEMENTS[placement](trained.alphas_cumprod[:count], steps)
        # A schedule of the chosen timesteps alone, since DDIMScheduler takes no list of timesteps.
        alphas_cumprod = trained.alphas_cumprod[self.timesteps.flip(0)].double()
        alphas_cumprod = alphas_cumprod + _LEAST_ALPHA_CUMPROD * torch.linspace(2, 1, steps)
        self._scheduler = SAMPLERS[name](
            steps,
            trained_betas=betas_of(alphas_cumprod),
            prediction_type="sample",
            timestep_spacing="trailing",
        )
        self._scheduler.set_timesteps(steps)
        self._is_stochastic = name in _STOCHASTIC

    def step(
        self, index: int, clean: Tensor, noisy: Tensor, generators: Sequence[torch.Generator]
    ) -> Tensor:
        """Return x_t at the timestep after `timesteps[index]`, given an estimate of x_0."""
        noise = None
        if self._is_stochastic:
            noise = send(draw_noise(noisy.shape[1:], generators), noisy.device)
        own_timestep = self._scheduler.timesteps[index]
        return self._scheduler.step(clean, own_timestep, noisy, variance_noise=noise).prev_sample


def sampler_of(scheduler: Any) -> str | None:
    """Return our name for one of diffusers' schedulers, or None if we have no such sampler."""
    kind = type(scheduler)
    if kind is DPMSolverMultistepScheduler:
        algorithms = {"dpmsolver++": "dpm++", "sde-dpmsolver++": "dpm++sde"}
        return algorithms.get(scheduler.config["algorithm_type"])
    return {DDPMScheduler: "ddpm", DDIMScheduler: "ddim"}.get(kind)


def require_same_process(scheduler: Any, trained: DDPMScheduler) -> None:
    """Refuse a scheduler whose noise or target differs from what the network was trained on."""
    name, config = type(scheduler).__name__, getattr(scheduler, "config", {})
    if sampler_of(scheduler) is None:
        raise InputError(
            f"Cannot sample with this {name}. Use DDPMScheduler, DDIMScheduler, or "
            "DPMSolverMultistepScheduler with dpmsolver++ or sde-dpmsolver++."
        )
    new, old = scheduler.alphas_cumprod, trained.alphas_cumprod
    same_noise = new.shape == old.shape and torch.allclose(new, old, rtol=1e-4, atol=1e-7)
    if not same_noise or config["prediction_type"] != trained.config["prediction_type"]:
        raise InputError(
            f"This {name} has another noise schedule or prediction_type than the model was "
            f"trained with. Use {name}.from_config(pipeline.scheduler.config)."
        )
    for option, usual in _FIXED_OPTIONS.items():
        if config.get(option, usual) not in (usual, None):
            raise InputError(f"Cannot sample with {option}={config[option]}. Leave it at {usual}.")
