"""Denoising and super-resolution along depth. Training degrades each scan to make its source."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.noise import draw_noise, draw_uniform
from unet3d.diffusion.residual import Residual
from unet3d.diffusion.spaces.base import Space
from unet3d.kinds.translation.condition import ByImage
from unet3d.runtime.errors import InputError
from unet3d.structs import SLICE_OFFSETS, SOURCE, Batch, Degradation, Tensors

_FWHM = 2 * math.sqrt(2 * math.log(2))  # Of a Gaussian, in standard deviations.
_SMOOTHNESS = 0.6  # Of the interpolation, as a standard deviation in thicknesses.
_PROJECTIONS = 16


def _number(key: str, value: float, low: float, high: float) -> float:
    if type(value) not in (int, float) or not low <= value <= high:
        raise InputError(f"condition.{key} is {value!r}. Use a number from {low:g} to {high:g}.")
    return value


class Restoration(ByImage):
    """The source is already close to the scan, so the model learns only the difference."""

    reads_voxels = True
    hint_names: Sequence[str] = ("source detail",)

    def __init__(self, with_mask: bool) -> None:
        super().__init__(with_mask)
        self.reads = self.masks

    @property
    def gain(self) -> float:
        """The factor that brings the difference from the source to about the noise's size."""
        raise NotImplementedError

    def hints(self, source: Tensor, inputs: Tensors) -> list[Tensor]:
        """Fine detail spans a hundredth of the window, so the network gets it magnified."""
        blurred = F.avg_pool3d(F.pad(source, (1,) * 6, mode="replicate"), 3, 1)
        return [torch.asinh(self.gain * (source - blurred))]

    def residual(self, inputs: Tensors, space: Space) -> Residual:
        if not space.is_linear:
            return Residual()
        return Residual(space.encode(self.source(inputs)), self.gain)


class NoisyScan(Restoration):
    """Denoising. `noise` is the standard deviation of white Gaussian noise, in the scans' unit."""

    def __init__(self, noise: float = 40.0, with_mask: bool = False) -> None:
        super().__init__(with_mask)
        self.noise = _number("noise", noise, 0.001, 1000)

    @property
    def source_degradation(self) -> Degradation:
        return Degradation(noise=self.noise)

    @property
    def gain(self) -> float:
        return (self.window[1] - self.window[0]) / 2 / self.noise

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        noise = draw_noise(batch.voxels.shape[1:], generators).to(batch.voxels.device)
        return {**batch.inputs, SOURCE: (batch.voxels + noise / self.gain).clamp(-1, 1)}


def _along_depth(matrix: Tensor, voxels: Tensor) -> Tensor:
    with torch.autocast(voxels.device.type, enabled=False):  # 16 bits would round to several HU.
        return torch.einsum("bij,bcjhw->bcihw", matrix, voxels.float())


def slice_profiles(offsets: Tensor) -> Tensor:
    """Return the matrix A, as (batch, thick, thin), that averages thin slices into thick ones.

    Each row is a Gaussian whose full width at half maximum is the thickness.
    """
    return torch.softmax(-0.5 * (offsets * _FWHM) ** 2, dim=2)


def _interpolation(offsets: Tensor) -> Tensor:
    """Return a smooth interpolation A⁺, as (batch, thin, thick), for which A A⁺ = I."""
    with torch.autocast(offsets.device.type, enabled=False):
        smooth = torch.softmax(-0.5 * (offsets / _SMOOTHNESS) ** 2, dim=1).mT
        return smooth @ torch.linalg.inv_ex(slice_profiles(offsets) @ smooth).inverse


class ThickSlices(Restoration):
    """Super-resolution along depth. One slice of the source spans `thickness` of the scan's."""

    hint_names = ("source detail", "slice phase/cos", "slice phase/sin")
    gain = 12.0

    def __init__(self, thickness: float = 4, with_mask: bool = False) -> None:
        super().__init__(with_mask)
        self.thickness = _number("thickness", thickness, 1.5, 16)

    @property
    def source_degradation(self) -> Degradation:
        return Degradation(thickness=self.thickness)

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        depth, device = batch.voxels.shape[2], batch.voxels.device
        count = max(round(depth / self.thickness), 1)
        thin = (torch.arange(depth, device=device) - (depth - 1) / 2) / self.thickness
        thick = torch.arange(count, device=device) - (count - 1) / 2
        shifts = draw_uniform(generators).to(device) - 0.5  # Slices may be cut anywhere.
        offsets = thin - thick[:, None] - shifts[:, None, None]
        source = _along_depth(slice_profiles(offsets), batch.voxels)
        return {**batch.inputs, SOURCE: source, SLICE_OFFSETS: offsets}

    def draw_for_sampling(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        drawn = self.draw(batch, generators)
        return {name: drawn[name] for name in (*self.needs, SLICE_OFFSETS)}

    def source(self, inputs: Tensors) -> Tensor:
        return _along_depth(_interpolation(inputs[SLICE_OFFSETS]), inputs[SOURCE]).clamp(-1, 1)

    def hints(self, source: Tensor, inputs: Tensors) -> list[Tensor]:
        angle = 2 * math.pi * inputs[SLICE_OFFSETS][:, :1, :, None, None]
        phases = [angle.cos().expand_as(source), angle.sin().expand_as(source)]
        return super().hints(source, inputs) + phases

    def _consistent(self, voxels: Tensor, inputs: Tensors) -> Tensor:
        """Replace what the thick slices measure, and keep the rest (Wang et al., 2022)."""
        offsets = inputs[SLICE_OFFSETS]
        missed = inputs[SOURCE] - _along_depth(slice_profiles(offsets), voxels)
        return voxels + _along_depth(_interpolation(offsets), missed)

    def constraint(self, inputs: Tensors, space: Space) -> Callable[[Tensor], Tensor]:
        shape = (inputs[SLICE_OFFSETS].shape[2], inputs[SOURCE].shape[3], inputs[SOURCE].shape[4])

        def project(clean: Tensor) -> Tensor:
            voxels = space.decode(clean[:, : space.channels], shape)
            clean[:, : space.channels] = space.encode(self._consistent(voxels, inputs))
            return clean

        return project if space.is_linear else lambda clean: clean

    def finish(self, voxels: Tensor, inputs: Tensors) -> Tensor:
        """Clipping to the window undoes a little of each projection, so the two take turns."""
        for _ in range(_PROJECTIONS):
            voxels = self._consistent(voxels.clamp(-1, 1), inputs)
        return voxels
