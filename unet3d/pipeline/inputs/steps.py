"""A frame: the grid that a sample is made on, and the way from there to the user's own grid."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from unet3d.data.geometry.grid import centred_affine
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.cropping import Spans
from unet3d.structs import Geometry, Tensors, Volume


def batch_of_one(image: Volume) -> Tensor:
    return torch.from_numpy(image.voxels).float()[None]


class Frame:
    """The model's own grid, for a sample that follows no image.

    `ScanFrame` lays that grid in a user's scan or mask, and `SourceFrame` enlarges it to cover a
    whole source image.
    """

    def __init__(self, settings: Preprocessing, geometry: Geometry) -> None:
        self.settings = settings  # Its `shape` is the frame's.
        self.affine = centred_affine(geometry.shape, geometry.spacing)
        self.tensors: Tensors = {}  # The inputs that define the frame, each as a batch of one.
        self.notices: list[str] = []
        self.kept: Spans | None = None  # The part of a restored sample that is kept, if not all.

    def oriented(self, image: Volume) -> Volume:
        """Return a RAS image in the coordinates that `affine` refers to."""
        return image

    def restore(self, sample: Sample) -> Sample:
        """Move a sample from the frame to the grid that the user gets it on."""
        return sample

    def record(self, sample: Sample) -> dict[str, Any]:
        """Return what a sample's record should say of what was made on this frame."""
        return {}

    def on_output_grid(self, labels: Volume) -> np.ndarray:
        """Resample a RAS label map to the grid that `restore` gives."""
        raise NotImplementedError("Only a scan or a source brings labels of its own.")
