"""A stage of a cascade (Ho et al., 2021): add fine detail to a coarser volume."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning, Normalise
from unet3d.diffusion.conditions.masks import one_hot
from unet3d.diffusion.noise import draw_noise, draw_uniform
from unet3d.diffusion.patches import POSITIONS, positions
from unet3d.diffusion.residual import Residual
from unet3d.diffusion.spaces.base import Space
from unet3d.runtime.devices import send
from unet3d.structs import LABELLED, MASK, Batch, Channels, Tensors

# A stage gets a coarser volume, and the standard deviation of the noise that is added to it.
COARSE, COARSE_NOISE = "coarse volume", "coarse noise level"
STAGE = "super_resolution"  # The key of a stage's own settings, among those of its condition.
NOISE_LEVEL = 0.08  # On a generated coarse volume, in sampling.
MOST_NOISE = 0.15  # The largest standard deviation of the noise on a coarse volume, in training.
_GAIN = 8.0  # Brings the fine detail to about the size of the diffusion's noise.
_UNPLACED = 0.2  # The share of training patches that get no position, as a user's scan gets none.
_TABLE = 4096


def _interpolate(x: Tensor, known: Tensor, values: Tensor) -> Tensor:
    """NumPy's `interp`, on tensors."""
    x = x.float().clamp(known[0], known[-1])
    below = torch.searchsorted(known, x.contiguous()).clamp(1, len(known) - 1) - 1
    return values[below].lerp(values[below + 1], (x - known[below]) / known.diff()[below])


def smooth_labels(labels: Tensor, factors: Sequence[int], count: int) -> Tensor:
    """Enlarge a label map without steps, by interpolating the mask of each of `count` labels."""
    scale = [float(factor) for factor in factors]
    best = F.interpolate((labels == 0).float(), scale_factor=scale, mode="trilinear")
    enlarged = torch.zeros_like(best, dtype=torch.uint8)
    for label in range(1, count):  # One at a time, so that memory does not grow with their number.
        share = F.interpolate((labels == label).float(), scale_factor=scale, mode="trilinear")
        enlarged.masked_fill_(share >= best.clamp(min=1e-6), label)
        best = torch.maximum(best, share)
    return enlarged


class SuperResolution(Conditioner):
    """The condition is the coarse volume, with the class, numbers and labels of the base model.

    To the user it has the inputs of `base`, the base model's condition. The coarse volume is made
    from each scan in training, and by the coarser model in sampling.
    """

    reads_voxels = True

    def __init__(
        self, base: Conditioner, factors: Sequence[int], normalise: Normalise | None = None
    ) -> None:
        self.base, self.factors = base, list(factors)
        self.reads, self.needs_every_mask = base.reads, base.needs_every_mask
        self.vocabulary, self.window = base.vocabulary, base.window
        units = np.linspace(*self.window, _TABLE, dtype=np.float32)
        scaled = np.linspace(-1, 1, _TABLE)
        if normalise is not None:
            scaled = normalise(units.reshape(1, 16, 16, 16).copy()).ravel()
        scaled, distinct = np.unique(scaled.astype(np.float32), return_index=True)
        self._scale = torch.from_numpy(np.stack([units[distinct], scaled]))

    @property
    def fitted(self) -> Any:
        return self.base.fitted

    @fitted.setter
    def fitted(self, values: Any) -> None:
        self.base.fitted = values

    def fit(self, cases: Sequence[Mapping[str, Any]]) -> Any:
        return self.base.fit(cases)

    @property
    def needs(self) -> Sequence[str]:
        return self.base.needs

    @property
    def gives_labels(self) -> bool:
        return self.base.gives_labels

    def channel_names(self, space: Space) -> Channels:
        labels = [f"mask {name}" for name in self.vocabulary.labels] if self.gives_labels else []
        return Channels(
            spatial=["coarse/interpolated", "coarse/detail", *POSITIONS, *labels],
            vector=[COARSE_NOISE, *self.base.channel_names(space).vector],
        )

    def shrunk(self, voxels: Tensor) -> Tensor:
        """Average blocks of voxels in HU or RU, as a scanner would. Both ends are in [-1, 1]."""
        units, scaled = send(self._scale, voxels.device)
        with torch.autocast(voxels.device.type, enabled=False):
            means = F.avg_pool3d(_interpolate(voxels, scaled, units), self.factors)
        return _interpolate(means, units, scaled)

    def with_noise(
        self, coarse: Tensor, levels: Tensor, generators: Sequence[torch.Generator]
    ) -> Tensors:
        """Conditioning augmentation: noise hides the faults that a generated coarse volume has."""
        levels = send(levels, coarse.device)
        noise = send(draw_noise(coarse.shape[1:], generators), coarse.device)
        return {COARSE: coarse + levels.view(-1, 1, 1, 1, 1) * noise, COARSE_NOISE: levels}

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        levels = MOST_NOISE * draw_uniform(generators) ** 2  # Mostly low.
        inputs = batch.inputs | self.with_noise(self.shrunk(batch.voxels), levels, generators)
        if "box" in inputs:
            is_placed = send(draw_uniform(generators) >= _UNPLACED, batch.voxels.device)
            inputs["box"] = inputs["box"] * is_placed.view(-1, 1, 1)
        return inputs

    def draw_for_sampling(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        return self.base.draw_for_sampling(batch, generators)

    def _enlarged(self, inputs: Tensors, mode: str) -> Tensor:
        scale = [float(factor) for factor in self.factors]
        return F.interpolate(inputs[COARSE].float(), scale_factor=scale, mode=mode)

    def residual(self, inputs: Tensors, space: Space) -> Residual:
        return Residual(self._enlarged(inputs, "trilinear"), _GAIN)

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        smooth, repeated = (self._enlarged(inputs, mode) for mode in ("trilinear", "nearest"))
        # The second is what interpolation lost. Both are scaled to vary about as much as x_t does.
        spatial = [2 * smooth, _GAIN * (repeated - smooth), positions(inputs.get("box"), smooth)]
        if self.gives_labels:
            masks = one_hot(inputs[MASK], self.vocabulary)
            if LABELLED in inputs:  # A scan without a mask is not all background.
                masks = masks * inputs[LABELLED].view(-1, 1, 1, 1, 1)
            spatial.append(masks)
        vector = [inputs[COARSE_NOISE][:, None] / MOST_NOISE]
        if self.base.channel_names(space).vector:
            encoded = self.base.encode(inputs, space).vector
            assert encoded is not None
            vector.append(encoded)
        return Conditioning(torch.cat(spatial, dim=1), torch.cat(vector, dim=1))
