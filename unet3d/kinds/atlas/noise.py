"""The noise that an atlas's samples start from.

A network that sees patches cannot match one side of a body to the other, so alone it paints
lopsided anatomy. But the broad part of the noise decides what it paints. That part is therefore
drawn on the template, where both sides of a symmetric anatomy share their places. Reading it from
there weakens it a little, which also makes skin and bone less ragged.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unet3d.diffusion.noise import draw_noise
from unet3d.kinds.atlas.warps import look_up

_BLUR = 0.35  # In voxels. What is finer than this stays each voxel's own, as a scanner's noise is.


def _broad_share(shape: Sequence[int]) -> Tensor:
    """Return a Gaussian blur's gain at each frequency."""
    frequencies = torch.meshgrid([torch.fft.fftfreq(size) for size in shape], indexing="ij")
    return torch.exp(-2 * (math.pi * _BLUR) ** 2 * torch.stack(frequencies).square().sum(0))


def _filtered(noise: Tensor, gains: Tensor) -> Tensor:
    return torch.fft.ifftn(torch.fft.fftn(noise, dim=(2, 3, 4)) * gains, dim=(2, 3, 4)).real


def anatomical_noise(
    places: Tensor, template_shape: Sequence[int], generators: Sequence[torch.Generator]
) -> Tensor:
    """`places` says where each voxel lies in the template, as (volume, 3, depth, height, width)."""
    shape = places.shape[2:]
    own, shared = (draw_noise((1, *each), generators).cpu() for each in (shape, template_shape))
    fine = _filtered(own, (1 - _broad_share(shape) ** 2).sqrt())
    broad = look_up(_filtered(shared, _broad_share(template_shape)), places.cpu().movedim(1, -1))
    return fine + broad
