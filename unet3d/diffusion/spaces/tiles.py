"""Run a convolutional network tile by tile, with the result that the whole volume would give.

Sizes are counted in cells. A cell is one latent position, and the voxels that it stands for.

MONAI's sliding window would not do: GroupNorm would take each window's own statistics.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Box = tuple[Any, ...]


class _MeasuredError(Exception):
    """Ends a pass at the layer whose input is being measured."""


class _Reach(TorchFunctionMode):
    """Add up the convolutions' radii, in cells. Module hooks would miss those of a fused block."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells, self.by_axis = cells, [0.0] * 3

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (torch.conv3d, torch.conv_transpose3d):
            for axis, size in enumerate(args[1].shape[2:]):
                # A strided or transposed kernel is counted in its coarser positions.
                coarser = min(args[0].shape[2 + axis], output.shape[2 + axis])
                self.by_axis[axis] += size // 2 * self.cells / coarser
        return output


def _box(spans: Sequence[tuple[int, int]], cell: Sequence[float]) -> Box:
    """Turn spans in cells into the index of a tensor that has `cell` positions in each cell."""
    return (..., *(slice(int(a * n), int(b * n)) for (a, b), n in zip(spans, cell, strict=True)))


@dataclass(frozen=True)
class _Tile:
    own: list[tuple[int, int]]  # The cells whose result it gives, as a span for each axis.
    wide: list[tuple[int, int]]  # The same with a margin, which is what the network is run on.

    def inner(self, features: Tensor) -> Tensor:
        """Cut the margin off."""
        cell = [n / (b - a) for n, (a, b) in zip(features.shape[2:], self.wide, strict=True)]
        spans = [(a - at, b - at) for (a, b), (at, _) in zip(self.own, self.wide, strict=True)]
        return features[_box(spans, cell)]


@dataclass(frozen=True)
class Tiled:
    """`run` takes `inputs` positions a cell to `outputs` positions, using the layers of `model`."""

    model: nn.Module
    run: Callable[[Tensor], Tensor]
    inputs: Sequence[int]
    outputs: Sequence[int]

    def trace(self, values: Tensor) -> tuple[int, list[nn.GroupNorm]]:
        """Return the receptive field's radius in cells, and the GroupNorms in the order of use."""
        norms: list[Any] = []
        with ExitStack() as stack, _Reach(cells=2) as reach:
            for layer in self.model.modules():
                if isinstance(layer, nn.GroupNorm):
                    hook = layer.register_forward_hook(lambda used, *_: norms.append(used))
                    stack.enter_context(hook)
            self.run(values.new_zeros(1, values.shape[1], *(reach.cells * n for n in self.inputs)))
        return math.ceil(max(reach.by_axis)), norms

    def _whole_norm(self, norm: nn.GroupNorm, values: Tensor, tiles: Sequence[_Tile]) -> Any:
        """Return a hook that makes `norm` use the whole volume's statistics.

        Measuring them takes one pass over all tiles, as far as that layer.
        """
        sums = values.new_zeros(3, len(values), norm.num_groups, dtype=torch.float64)

        def measure(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            groups = tile.inner(arguments[0]).reshape(len(values), norm.num_groups, -1)
            variance, mean = torch.var_mean(groups, -1, correction=0)
            variance, mean = variance.double(), mean.double()
            moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
            sums.add_(moments * groups.shape[-1])
            raise _MeasuredError

        with norm.register_forward_pre_hook(measure):
            for tile in tiles:
                with suppress(_MeasuredError):
                    self.run(values[_box(tile.wide, self.inputs)])
        group_size = norm.num_channels // norm.num_groups
        mean, square = (sums[1:] / sums[0]).repeat_interleave(group_size, dim=2)
        scale = norm.weight * (square - mean**2 + norm.eps).rsqrt()
        shift = (norm.bias - mean * scale).to(values.dtype)[..., None, None, None]
        scale = scale.to(values.dtype)[..., None, None, None]
        return lambda _module, arguments, _output: arguments[0] * scale + shift

    def __call__(self, values: Tensor, size: int) -> Tensor:
        """Run the network on tiles whose side is `size` cells, without their margin."""
        cells = [n // factor for n, factor in zip(values.shape[2:], self.inputs, strict=True)]
        if max(cells) <= size:
            return self.run(values)
        margin, norms = self.trace(values)
        tiles = []
        for corner in product(*(range(0, count, size) for count in cells)):
            own = [(at, min(at + size, n)) for at, n in zip(corner, cells, strict=True)]
            wide = [
                (max(a - margin, 0), min(b + margin, n))
                for (a, b), n in zip(own, cells, strict=True)
            ]
            tiles.append(_Tile(own, wide))
        whole = None
        with ExitStack() as stack:
            for norm in norms:
                stack.enter_context(
                    norm.register_forward_hook(self._whole_norm(norm, values, tiles))
                )
            for tile in tiles:
                part = tile.inner(self.run(values[_box(tile.wide, self.inputs)]))
                if whole is None:
                    shape = (n * factor for n, factor in zip(cells, self.outputs, strict=True))
                    whole = part.new_empty(*part.shape[:2], *shape)
                whole[_box(tile.own, self.outputs)] = part
                del part  # Or it would hold this tile's memory through the next one's pass.
        assert whole is not None
        return whole
