"""The spaces that diffusion can run in."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from unet3d.errors import InputError
from unet3d.spaces.latent import LatentSpace
from unet3d.spaces.voxel import VoxelSpace
from unet3d.spaces.wavelet import WaveletSpace
from unet3d.structs import Space

SPACES: dict[str, Any] = {"voxel": VoxelSpace, "wavelet": WaveletSpace, "latent": LatentSpace}


def make_space(settings: Mapping[str, Any]) -> Space:
    """`settings` holds the space's name, its fields, and maybe those of other spaces."""
    if settings["name"] not in SPACES:
        raise InputError(f"Unknown space {settings['name']!r}. Use {', '.join(SPACES)}.")
    kind = SPACES[settings["name"]]
    return kind(
        **{each.name: settings[each.name] for each in fields(kind) if each.name in settings}
    )
