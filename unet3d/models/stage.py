"""The network of a stage, an atlas or a lesion model: small, with no normalisation over space.

Each output depends only on the inputs near it. So the network treats a training patch and a whole
volume alike, and a large volume can be cut into tiles that need no blending.
"""

import math
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from unet3d.models.cpu_kernels import Conv3d
from unet3d.models.network import Network, NetworkOutput
from unet3d.runtime.formats import check_version

FORMAT_VERSION = 1
_EMBEDDING = 64
_BRANCH_SCALE = 0.3  # Keeps the activations' size steady without a norm.
_DECODER_BLOCKS = 3  # Edges are drawn on the fine grid, and depth there helps more than width.
_TILE_VOXELS = 2**21  # With the default widths, a tile's activations take about 0.7 GiB.


def _convolution(inputs: int, outputs: int, kernel: Sequence[int]) -> nn.Conv3d:
    depth, height, width = kernel
    return Conv3d(inputs, outputs, (depth, height, width), padding="same")


class Film(nn.Module):
    """Scale and shift each channel by a function of the noise level (Perez et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(_EMBEDDING, 2 * width)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.linear(embedding)[..., None, None, None].chunk(2, dim=1)
        return torch.addcmul(shift, features, 1 + scale)


class Gain(nn.Module):
    """Scale each channel by the exponential of a function of the noise level.

    At low noise, small differences must be amplified many times, which `Film` is slow to learn.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(_EMBEDDING, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        return features * self.linear(embedding).exp()[..., None, None, None]


class CoarseBlock(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _convolution(width, width, (3, 3, 3))
        self.film = Film(width)
        self.second = _convolution(width, width, (3, 3, 3))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        branch = self.film(self.first(F.silu(features)), embedding)
        return features.add(self.second(F.silu(branch)), alpha=_BRANCH_SCALE)


class FineBlock(nn.Module):
    """A residual block in which half of the channels gate the others (Dauphin et al., 2017).

    A gate can switch a filter off at an edge, so one block smooths tissue and keeps its outline.
    """

    def __init__(self, width: int, kernel: Sequence[int]) -> None:
        super().__init__()
        gates = math.ceil(width / 2)
        self.first = _convolution(width, 2 * gates, kernel)
        self.film = Film(2 * gates)
        self.second = _convolution(gates, width, (1, 1, 1))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        values, gates = self.film(self.first(features), embedding).chunk(2, dim=1)
        return features.add(self.second(values * gates.sigmoid()), alpha=_BRANCH_SCALE)


class StageNetwork(Network):
    """Two levels: a narrow one on the fine grid, and a wide one on the coarse volume's grid."""

    _repeated_blocks = ["CoarseBlock", "FineBlock"]
    tiles_itself = True

    @register_to_config
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        vector_channels: int,
        shape: Sequence[int],
        factors: Sequence[int] = (2, 2, 2),
        widths: Sequence[int] = (16, 32),
        coarse_blocks: int = 2,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__()
        check_version("The stage's config.json", format_version, FORMAT_VERSION)
        narrow, wide = widths
        self.factors = list(factors)
        # Along an axis that is not split, the wide level has the same voxels and does the work.
        self.fine_kernel = kernel = [3 if factor > 1 else 1 for factor in factors]
        block_values = narrow * math.prod(factors)
        self.embed = nn.Sequential(
            nn.Linear(_EMBEDDING + vector_channels, _EMBEDDING),
            nn.SiLU(),
            nn.Linear(_EMBEDDING, _EMBEDDING),
            nn.SiLU(),
        )
        self.input_gain = Gain(in_channels)
        self.enter = _convolution(in_channels, narrow, kernel)
        self.encode = FineBlock(narrow, kernel)
        self.down = nn.Linear(block_values, wide)
        self.middle = nn.ModuleList(CoarseBlock(wide) for _ in range(coarse_blocks))
        self.up = nn.Linear(wide, block_values)
        self.decode = nn.ModuleList(FineBlock(narrow, kernel) for _ in range(_DECODER_BLOCKS))
        self.leave = _convolution(narrow, 2 * out_channels, kernel)
        nn.init.zeros_(self.leave.weight)
        self.output_gain = Gain(2 * out_channels)

    def input_layers(self) -> list[nn.Module]:
        films = [each for each in self.modules() if isinstance(each, Film)]
        return [self.embed, self.input_gain, self.enter, *films]

    def output_layers(self) -> list[nn.Module]:
        return [self.leave, self.output_gain]

    def forward(self, sample: Tensor, timestep: Tensor, vector: Tensor) -> NetworkOutput:
        time = get_timestep_embedding(timestep, _EMBEDDING).to(vector.dtype)
        embedding = self.embed(torch.cat([time, vector], dim=1))
        depth, height, width = grid = sample.shape[2:]
        lacking = [-size % factor for size, factor in zip(grid, self.factors, strict=True)]
        if any(lacking):  # The coarse level takes whole blocks of voxels.
            sample = F.pad(sample, (0, lacking[2], 0, lacking[1], 0, lacking[0]), mode="replicate")
        is_small = torch.is_grad_enabled() or math.prod(grid) <= _TILE_VOXELS
        output = (self._predict if is_small else self._predict_in_tiles)(sample, embedding)
        return NetworkOutput(output[:, :, :depth, :height, :width])

    def _predict(self, sample: Tensor, embedding: Tensor) -> Tensor:
        inputs = self.input_gain(sample, embedding)
        fine = self.enter(inputs.contiguous(memory_format=torch.channels_last_3d))
        fine = self.encode(fine, embedding)
        coarse = self._to_coarse(fine)
        for block in self.middle:
            coarse = block(coarse, embedding)
        fine = fine + self._to_fine(coarse)
        for block in self.decode:
            fine = block(fine, embedding)
        # How much of x_t is noise differs from flat air to bone, so each voxel gets its own skip.
        offset, skip = self.output_gain(self.leave(fine), embedding).chunk(2, dim=1)
        return offset + skip * sample[:, : skip.shape[1]]

    # These two are strided convolutions, written as matrix products on blocks of voxels because
    # some CPUs compute one of those strides wrongly in bf16.

    def _to_coarse(self, fine: Tensor) -> Tensor:
        (batch, channels, depth, height, width), (a, b, c) = fine.shape, self.factors
        blocks = fine.movedim(1, -1).reshape(
            batch, depth // a, a, height // b, b, width // c, c, channels
        )
        return self.down(blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4)).movedim(-1, 1)

    def _to_fine(self, coarse: Tensor) -> Tensor:
        (batch, _, depth, height, width), (a, b, c) = coarse.shape, self.factors
        blocks = self.up(coarse.movedim(1, -1)).unflatten(-1, (a, b, c, -1))
        fine = blocks.permute(0, 1, 4, 2, 5, 3, 6, 7)
        return fine.reshape(batch, depth * a, height * b, width * c, -1).movedim(-1, 1)

    def margins(self) -> list[int]:
        """Return how far an output looks along each axis, in voxels, rounded up to whole blocks."""
        margins = []
        for factor, size in zip(self.factors, self.fine_kernel, strict=True):
            before = math.ceil(2 * (size // 2) / factor)  # `enter` and `encode`.
            after = math.ceil((len(self.decode) + 1) * (size // 2) / factor)
            margins.append(factor * (before + 2 * len(self.middle) + after))
        return margins

    def _predict_in_tiles(self, sample: Tensor, embedding: Tensor) -> Tensor:
        grid, margins = sample.shape[2:], self.margins()
        sides = list(grid)
        while math.prod(sides) > _TILE_VOXELS:  # Halve the longest side, in whole blocks.
            axis = sides.index(max(sides))
            sides[axis] = self.factors[axis] * math.ceil(sides[axis] / self.factors[axis] / 2)
        output = sample.new_empty(len(sample), self.config["out_channels"], *grid)
        for corner in product(*(range(0, n, side) for n, side in zip(grid, sides, strict=True))):
            tile, with_margin, inner = [], [], []
            for start, side, margin in zip(corner, sides, margins, strict=True):
                first = max(start - margin, 0)
                tile.append(slice(start, start + side))
                with_margin.append(slice(first, start + side + margin))
                inner.append(slice(start - first, start - first + side))
            output[:, :, *tile] = self._predict(sample[:, :, *with_margin], embedding)[:, :, *inner]
        return output
