"""The spaces that diffusion can run in."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Protocol

from torch import Tensor

from unet3d.errors import InputError
from unet3d.spaces.voxel import VoxelSpace
from unet3d.spaces.wavelet import WaveletSpace
from unet3d.structs import Shape


class Space(Protocol):
    @property
    def channels(self) -> int: ...

    def encoded_shape(self, shape: Shape) -> Shape: ...

    def encode(self, voxels: Tensor) -> Tensor: ...

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor: ...

    def clip(self, encoded: Tensor) -> Tensor:
        """Bring an estimate back among the values that stand for voxels in [-1, 1]."""


SPACES: dict[str, Any] = {"voxel": VoxelSpace, "wavelet": WaveletSpace}


def make_space(settings: Mapping[str, Any]) -> Space:
    """`settings` holds the space's name, its fields, and maybe those of other spaces."""
    if settings["name"] not in SPACES:
        raise InputError(f"Unknown space {settings['name']!r}. Use {', '.join(SPACES)}.")
    kind = SPACES[settings["name"]]
    return kind(
        **{each.name: settings[each.name] for each in fields(kind) if each.name in settings}
    )
