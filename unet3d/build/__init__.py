"""Dataclasses to objects."""

from unet3d.build.models import (
    autoencoder,
    conditioner,
    network,
    patch,
    pipeline,
    plain_channels,
    reads,
    space,
    trainee,
    unet,
)
from unet3d.build.training import (
    learning_rate,
    quality_meter,
    step_settings,
    stream,
    train_state,
    wire_dtype,
)

__all__ = [
    "autoencoder",
    "conditioner",
    "learning_rate",
    "network",
    "patch",
    "pipeline",
    "plain_channels",
    "quality_meter",
    "reads",
    "space",
    "step_settings",
    "stream",
    "train_state",
    "trainee",
    "unet",
    "wire_dtype",
]
