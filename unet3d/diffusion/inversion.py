"""DDIM inversion: find the noise from which DDIM would sample a given volume."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioning
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.samplers import Sampler
from unet3d.diffusion.sampling import OverflowCheck

_ITERATIONS = 4
_RIDGE = 1e-3
_TOLERANCE = 0.01  # The largest mean error. Voxels span 2, so this is 10 HU by default.


def _solve(step: Callable[[Tensor], Tensor], result: Tensor) -> Tensor:
    """Find a step's input, by fixed-point iteration with Anderson mixing (Pan et al., 2023).

    One iteration alone is the usual DDIM inversion, whose errors add up over the steps. Without
    the mixing it diverges where a step amplifies, as the first ones do with a volume's layout.
    """
    start, guesses, misses = result, [], []
    for _ in range(_ITERATIONS):
        misses.append((result - step(start)).flatten(1))
        guesses.append(start.flatten(1) + misses[-1])
        # For each volume, the mean of the guesses so far whose misses cancel best.
        missed = torch.stack(misses, dim=1).double()
        products = missed @ missed.mT
        ridge = torch.diag_embed(_RIDGE * products.diagonal(dim1=1, dim2=2) + 1e-20)
        weights = torch.linalg.solve_ex(products + ridge, torch.ones_like(products[:, 0]))[0]
        weights = (weights / weights.sum(dim=1, keepdim=True)).to(result)
        start = (weights[..., None] * torch.stack(guesses, dim=1)).sum(dim=1).view_as(result)
    return start


def invert(
    network: GuidedNetwork, sampler: Sampler, clean: Tensor, conditioning: Conditioning
) -> Tensor:
    overflows, last = OverflowCheck(), len(sampler.timesteps) - 1

    def step(index: int, noisy: Tensor) -> Tensor:
        timestep = sampler.timesteps[index]
        prediction = network(noisy, timestep, conditioning)
        overflows.note(prediction, timestep)
        estimate = network.denoiser.estimate(prediction, noisy, timestep, conditioning)
        x_0 = conditioning.residual.of(estimate)
        return x_0 if index == last else sampler.step(index, x_0, noisy, ())

    noisy = wanted = conditioning.residual.of(clean)
    for index in range(last, -1, -1):
        noisy = _solve(partial(step, index), noisy)
    # The iteration has no guarantee, and later steps amplify its misses, so try the result.
    back = noisy
    for index in range(last + 1):
        back = step(index, back)
    overflows.require_finite()
    error = float((back - wanted).abs().flatten(1).mean(1).max())
    if error > _TOLERANCE:
        warnings.warn(
            f"Inversion did not converge: sampling from this noise misses the latents by "
            f"{error:.2g} on average. Use more steps or a model that has trained for longer, and "
            "scans like those that it learnt.",
            RuntimeWarning,
            stacklevel=1,
        )
    return noisy
