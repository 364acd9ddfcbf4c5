"""Left-right flip and zoom, decided by the generator that the caller passes."""

from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms.spatial.array import Flip, Zoom


@dataclass(frozen=True)
class Augmentation:
    flip_probability: float = 0.0
    zoom_probability: float = 0.0
    zoom_range: tuple[float, float] = (1.0, 1.0)

    def __call__(self, voxels: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        flip, zoom, factor = rng.random(), rng.random(), rng.uniform(*self.zoom_range)
        if flip < self.flip_probability:
            voxels = Flip(spatial_axis=2)(voxels)  # Width is the patient's left-right axis.
        if zoom < self.zoom_probability:
            voxels = Zoom(factor, mode="trilinear", padding_mode="edge")(voxels)
        return voxels.as_subclass(torch.Tensor)
