"""Feature vectors of 2D slices, for KID."""

from itertools import pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import numpy_generator

# Everything, soft tissue and bone: one input channel each.
_WINDOWS = torch.tensor([[-1000.0, 1000.0], [-160.0, 240.0], [-300.0, 700.0]])
_WIDTHS = (3, 16, 32, 48, 32)
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_PRETRAINED_SIZE = 224


class Extractor(Protocol):
    name: str

    def __call__(self, slices: Tensor) -> Tensor:
        """From (slice, row, column) in HU to (slice, feature)."""


def _in_three_windows(slices: Tensor) -> Tensor:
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
        features = 2 * _in_three_windows(slices) - 1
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


class PretrainedFeatures:
    """The pooled output of an image model from the Hugging Face hub or from a folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            from transformers import AutoModel
        except ImportError:
            raise InputError(
                '--extractor needs transformers. Run pip install ".[extractor]".'
            ) from None
        try:
            self._model = AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, use_kernels=False
            ).eval()
            self(torch.zeros(1, 8, 8))
        except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
            raise InputError(
                f"--extractor: cannot use {name}: {str(error).strip().splitlines()[0]} Name an "
                "image model in safetensors, such as facebook/dinov2-small, or its folder."
            ) from None

    @torch.no_grad()
    def __call__(self, slices: Tensor) -> Tensor:
        pictures = F.interpolate(
            _in_three_windows(slices), _PRETRAINED_SIZE, mode="bilinear", antialias=True
        )
        mean, deviation = _IMAGENET[:, :, None, None]
        return self._model(pixel_values=(pictures - mean) / deviation).pooler_output.flatten(1)
