"""Feature vectors of 2D slices, from a network that needs no download."""

from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.evaluation.scans import evenly
from unet3d.runtime.seeding import numpy_generator

# Everything, soft tissue and bone: one input channel each.
_WINDOWS = torch.tensor([[-1000.0, 1000.0], [-160.0, 240.0], [-300.0, 700.0]])
_WIDTHS = (3, 16, 32, 48, 32)
PLANES = ("axial", "coronal", "sagittal")
SLICES = 8


class Extractor(Protocol):
    name: str

    def __call__(self, slices: Tensor) -> Tensor:
        """From (slice, row, column) in HU to (slice, feature)."""


def features_by_plane(volume: Tensor, extractor: Extractor) -> dict[str, np.ndarray]:
    """Return (slice, feature) for a few evenly spaced slices in each plane."""
    return {
        plane: extractor(volume.movedim(axis, 0)[evenly(volume.shape[axis], SLICES)]).numpy()
        for axis, plane in enumerate(PLANES)
    }


def in_three_windows(slices: Tensor) -> Tensor:
    low, high = _WINDOWS.T[:, :, None, None]
    return ((slices[:, None] - low) / (high - low)).clamp(0, 1)


class RandomFeatures:
    """A small network with fixed random weights. Needs no download and takes any size."""

    name = "built-in random convolutions, version 1"

    def __init__(self) -> None:
        rng = numpy_generator("features", 1)
        self._kernels = [
            torch.from_numpy(
                rng.normal(0, (2 / 9 / inputs) ** 0.5, (outputs, inputs, 3, 3))
            ).float()
            for inputs, outputs in pairwise(_WIDTHS)
        ]

    def __call__(self, slices: Tensor) -> Tensor:
        features = 2 * in_three_windows(slices) - 1
        textures: list[Tensor] = []
        for kernel in self._kernels:
            if textures:  # Without each map's mean, deeper filters answer to structure.
                features = features - features.mean((2, 3), keepdim=True)
            features = F.conv2d(F.pad(features, (1, 1, 1, 1), mode="replicate"), kernel).relu()
            textures.append(features.mean((2, 3)))
            layout = F.adaptive_avg_pool2d(features, 2).flatten(1)
            rows, columns = features.shape[2:]
            features = F.adaptive_avg_pool2d(features, (-(-rows // 2), -(-columns // 2)))
        return torch.cat([*textures, layout], dim=1)
