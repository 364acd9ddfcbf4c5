"""The space that a config names, with its autoencoder if it has one."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from unet3d.config.keys import comparable
from unet3d.config.schema import Config, DataConfig
from unet3d.config.source_model import source_of
from unet3d.data.intensity import DEFAULT_SCALE
from unet3d.diffusion.spaces import make_space
from unet3d.diffusion.spaces.base import Space
from unet3d.models.autoencoder import Autoencoder3D
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import seed_default_generator
from unet3d.training.autoencoder_loader import open_autoencoder


def new_autoencoder(config: Config) -> Autoencoder3D:
    """Untrained, with the same weights on every rank."""
    settings = config.autoencoder
    seed_default_generator(config.seed, "weights", device=torch.device("cpu"))
    return Autoencoder3D(
        factors=settings.factors,
        widths=settings.widths,
        latent_channels=settings.latent_channels,
        layers_per_block=settings.layers_per_block,
        window=config.data.window,
        intensity=comparable(config.data.intensity.settings()),
    )


def _require_same_scale(path: Path, stored: Mapping[str, Any], data: DataConfig) -> None:
    ours = {"window": data.window, "intensity": comparable(data.intensity.settings())}
    theirs = {
        "window": stored.get("window") or data.window,
        "intensity": stored.get("intensity") or DEFAULT_SCALE,
    }
    for key in ours:
        if ours[key] != theirs[key]:
            raise InputError(
                f"data.{key} is {ours[key]}, but the autoencoder in {path} was trained with "
                f"{theirs[key]}. Leave data.{key} out, and it will be the autoencoder's."
            )


def export_with_same_latents(config: Config, space: Space) -> Path | None:
    """The source's export, if its latents are those of this run's autoencoder."""
    export = source_of(config).export if config.train.init_from else None
    if export is None or space.autoencoder is None or not (export / "autoencoder").is_dir():
        return None
    theirs = open_autoencoder(export, config.space.monai_range)
    return export if weights_digest(theirs) == weights_digest(space.autoencoder) else None


def open_space(config: Config, export: Path | None = None) -> Space:
    """A run that resumes uses the autoencoder in its own `export`, as the original may change."""
    settings = asdict(config.space)
    if config.space.name == "latent" and config.space.autoencoder is None:  # For planning.
        settings["autoencoder"] = new_autoencoder(config).requires_grad_(False)
    elif config.space.name == "latent":
        path = Path(settings["autoencoder"]).expanduser()
        path = export if export and (export / "autoencoder").is_dir() else path
        settings["autoencoder"] = open_autoencoder(path, config.space.monai_range)
        _require_same_scale(path, settings["autoencoder"].config, config.data)
    return make_space(settings)
