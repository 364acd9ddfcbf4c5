"""The spaces that diffusion can run in."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from unet3d.diffusion.spaces.base import Space
from unet3d.diffusion.spaces.latent import LatentSpace
from unet3d.diffusion.spaces.wavelet import WaveletSpace
from unet3d.runtime.errors import InputError

SPACES: dict[str, Any] = {"voxel": Space, "wavelet": WaveletSpace, "latent": LatentSpace}


def make_space(settings: Mapping[str, Any]) -> Space:
    """Build the space that `settings` names. The fields of other spaces are ignored."""
    if settings["name"] not in SPACES:
        raise InputError(f"Unknown space {settings['name']!r}. Use {', '.join(SPACES)}.")
    kind = SPACES[settings["name"]]
    return kind(**{name: settings[name] for name in signature(kind).parameters if name in settings})
