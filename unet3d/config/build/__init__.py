"""From a checked config to objects."""

from unet3d.kinds.autoencoder.blueprint import AutoencoderBlueprint
from unet3d.config.build.blueprint import Blueprint
from unet3d.kinds.lesions.blueprint import LesionBlueprint
from unet3d.kinds.cascade.blueprint import StageBlueprint
from unet3d.config.build.training import (
    learning_rate,
    reduce_dtype,
    scorecard,
    step_settings,
    stream,
    train_state,
    worker_limits,
)
from unet3d.config.schema import STAGE_NETWORK, Config

__all__ = [
    "Blueprint",
    "blueprint",
    "learning_rate",
    "reduce_dtype",
    "scorecard",
    "step_settings",
    "stream",
    "train_state",
    "worker_limits",
]


def blueprint(config: Config) -> Blueprint:
    if config.inserts_lesions:
        return LesionBlueprint(config)
    if config.model.class_name == STAGE_NETWORK:
        return StageBlueprint(config)
    return {"diffusion": Blueprint, "autoencoder": AutoencoderBlueprint}[config.train.part](config)
