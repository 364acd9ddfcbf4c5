"""Reconstruction guidance, by which a model that never learnt to inpaint can extend a scan.

Putting the known voxels back at each step joins a small hole to its surroundings, but not a slab
that touches them on one side. So the whole estimate is moved the way that would bring its known
part nearer to the scan (Ho et al., 2022), weighted as by Song et al. (2023).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.sampling import Edit
from unet3d.structs import REGION, SCAN, Tensors

_VARIANCE = 0.1  # Roughly the variance of a scan about the mean scan.
_LEAST_ALPHA = 0.02


def continuing(network: GuidedNetwork, inputs: Tensors) -> Edit:
    denoiser, space = network.denoiser, network.denoiser.space
    scan, conditioning = space.encode(inputs[SCAN]), denoiser.conditioning(inputs)
    known = F.max_pool3d(inputs[REGION].float(), list(space.factors), ceil_mode=True) == 0

    def edit(_index: int, timestep: Tensor, noisy: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x_t = noisy.detach().requires_grad_()
            estimate = denoiser.denoise(network.network, x_t, timestep, conditioning)
            error = estimate[:, : space.channels] - scan
            (gradient,) = torch.autograd.grad((error * known).square().sum() / 2, x_t)
        process = denoiser.objective.process(timestep, noisy.device)
        alpha, sigma = process.alpha, process.sigma
        weight = (alpha**2 + sigma**2 / _VARIANCE) / alpha.clamp(min=_LEAST_ALPHA)
        return noisy, denoiser.clipped(clean - weight * gradient)

    return edit
