"""Left-right flip and zoom, decided by the generator that the caller passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms.spatial.array import Flip, Zoom


def _zoom(voxels: torch.Tensor, factor: float) -> torch.Tensor:
    """MONAI's trilinear zoom, in-plane and then in depth, which takes half as long."""
    planes = Zoom(factor, mode="bilinear", padding_mode="edge")(voxels.flatten(0, 1))
    along_depth = Zoom(factor, mode="linear", padding_mode="edge")(torch.eye(voxels.shape[1]))
    columns = planes.as_subclass(torch.Tensor).reshape(*voxels.shape[:2], -1)
    return (along_depth.as_subclass(torch.Tensor).T @ columns).view(voxels.shape)


@dataclass(frozen=True)
class Change:
    """What is done to one sample."""

    flip: bool = False
    zoom: float = 1.0

    def labels(self) -> torch.Tensor:
        """All zero for no change. Any zoom also blurs, so that has a label of its own."""
        return torch.tensor([self.flip, self.zoom != 1, 10 * math.log(self.zoom)])

    def __call__(self, voxels: torch.Tensor) -> torch.Tensor:
        if self.flip:
            # Width is the patient's left-right axis.
            voxels = Flip(spatial_axis=2)(voxels).as_subclass(torch.Tensor)
        if self.zoom != 1 and min(voxels.shape[1:]) > 1:
            voxels = _zoom(voxels, self.zoom)
        return voxels


@dataclass(frozen=True)
class Augmentation:
    flip_probability: float = 0.0
    zoom_probability: float = 0.0
    zoom_range: Sequence[float] = (1.0, 1.0)
    tell_model: bool = False

    def draw(self, rng: np.random.Generator) -> Change:
        low, high = self.zoom_range
        flip, zoom, factor = rng.random(), rng.random(), rng.uniform(low, high)
        return Change(flip < self.flip_probability, factor if zoom < self.zoom_probability else 1.0)
