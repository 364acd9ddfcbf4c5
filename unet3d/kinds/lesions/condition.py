"""Draw a lesion and its rim, given its mask and the scan around it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.residual import Residual
from unet3d.diffusion.spaces.base import Space
from unet3d.structs import (
    MASK,
    REGION,
    SCAN,
    VALID,
    Batch,
    Channels,
    Kind,
    Tensors,
)

LESION_LEVEL, LESION_NOISE = "lesion level", "lesion noise"  # Medians, on the model's scale.
_GAIN = 8.0  # Brings a lesion's texture to about the size of the diffusion's noise.
_MOST_DETAIL = 3.0


def _pooled(pool: Callable[..., Tensor], values: Tensor, radii: Sequence[int]) -> Tensor:
    """Pool over a box around each voxel, one axis at a time."""
    for axis, radius in enumerate(radii):
        kernel, padding = [1, 1, 1], [0] * 6
        kernel[axis], padding[4 - 2 * axis], padding[5 - 2 * axis] = 2 * radius + 1, radius, radius
        values = pool(F.pad(values, padding), kernel, stride=1)
    return values


def _median(values: Tensor, where: Tensor) -> Tensor:
    chosen = values.float().masked_fill(~where, torch.nan)
    return chosen.flatten(1).nanquantile(0.5, dim=1).nan_to_num()


def _roughness(voxels: Tensor) -> Tensor:
    """Return how far each voxel is from the mean of its four neighbours in the slice."""
    wide = F.pad(voxels, (1, 1, 1, 1, 0, 0), mode="replicate")
    around = wide[..., :-2, 1:-1] + wide[..., 2:, 1:-1] + wide[..., 1:-1, :-2] + wide[..., 1:-1, 2:]
    return (voxels - around / 4).abs()


class LesionInpainting(Conditioner):
    """The network sees the mask, the scan beyond the rim, and the lesion's level and noise.

    In training those two are measured on the real lesion. In sampling they are chosen, which sets
    the contrast and keeps the noise that of the patient. `fitted` is the library of lesions.
    """

    reads = {MASK: Kind.LABEL_MAP}
    needs = (SCAN,)

    def channel_names(self, space: Space) -> Channels:
        spatial = ["lesion", "known voxels", "first guess", "first guess/detail"]
        return Channels(spatial=spatial, vector=[LESION_LEVEL, LESION_NOISE])

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        scan, lesion = batch.voxels, batch.inputs[MASK] > 0
        region = _pooled(F.max_pool3d, lesion.float(), self.fitted["rim"])
        return batch.inputs | {
            SCAN: scan,
            REGION: region.bool(),
            VALID: region,  # So the loss counts the lesion and its rim alone.
            LESION_LEVEL: _median(scan, lesion),
            LESION_NOISE: _median(_roughness(scan), lesion),
        }

    def _first_guess(self, inputs: Tensors) -> Tensor:
        """Return the scan with a flat lesion, which fades into the surroundings across the rim."""
        lesion, known = (inputs[MASK] > 0).float(), (~inputs[REGION]).float()
        level = inputs[LESION_LEVEL].view(-1, 1, 1, 1, 1)
        given = torch.cat([level * lesion + inputs[SCAN] * known, lesion + known], dim=1)
        with torch.autocast(given.device.type, enabled=False):
            sums, weights = _pooled(F.avg_pool3d, given, self.fitted["rim"]).chunk(2, dim=1)
        return torch.where(inputs[REGION], sums / weights.clamp(min=1e-6), inputs[SCAN])

    def residual(self, inputs: Tensors, space: Space) -> Residual:
        return Residual(self._first_guess(inputs), _GAIN)

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        guess, level = self._first_guess(inputs), inputs[LESION_LEVEL]
        # The surroundings' noise at the scale of x_t, so that the network can continue it.
        detail = (_GAIN * (guess - level.view(-1, 1, 1, 1, 1))).clamp(-_MOST_DETAIL, _MOST_DETAIL)
        masks = [(inputs[MASK] > 0).float(), (~inputs[REGION]).float()]
        return Conditioning(
            spatial=torch.cat([*masks, 2 * guess, detail], dim=1),
            vector=torch.stack([2 * level, 4 * _GAIN * inputs[LESION_NOISE]], dim=1),
        )
