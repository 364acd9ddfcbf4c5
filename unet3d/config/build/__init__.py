"""From a checked config to objects."""

from pathlib import Path

from unet3d.config.build.diffusion import Blueprint
from unet3d.config.build.training import (
    learning_rate,
    reduce_dtype,
    scorecard,
    step_settings,
    stream,
    train_state,
    worker_limits,
)
from unet3d.config.schema import Config
from unet3d.data.cohort.cases import Cohort
from unet3d.model_kind import kind_of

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


def blueprint(
    config: Config, cohort: Cohort | None = None, resumed_export: Path | None = None
) -> Blueprint:
    return kind_of(config).blueprint(config)(config, cohort, resumed_export)
