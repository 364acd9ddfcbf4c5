"""The noise that an atlas's samples start from.

A network that sees patches cannot match one side of a body to the other, so alone it paints
lopsided anatomy. But the broad part of the noise decides what it paints. That part is therefore
drawn on the template, where both sides of a symmetric anatomy share their places. Reading it from
there weakens it a little, which also makes skin and bone less ragged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unet3d.diffusion.noise import draw_noise
from unet3d.kinds.atlas.warps import blur_gains, filtered, look_up

# In voxels. What is finer stays each voxel's own, as a scanner's noise is.
_BLUR = (0.35, 0.35, 0.35)


def anatomical_noise(
    places: Tensor, template_shape: Sequence[int], generators: Sequence[torch.Generator]
) -> Tensor:
    """`places` says where each voxel lies in the template, as (volume, 3, depth, height, width)."""
    shape = places.shape[2:]
    own, shared = (draw_noise((1, *each), generators).cpu() for each in (shape, template_shape))
    fine = filtered(own, (1 - blur_gains(shape, _BLUR) ** 2).sqrt())
    broad = filtered(shared, blur_gains(template_shape, _BLUR))
    return fine + look_up(broad, places.cpu().movedim(1, -1))
