"""A model's spec: the config keys that say what the model is, and how it was trained.

Training stores them in the export's model_index.json, and fine-tuning starts from them.
"""

from typing import Any

from unet3d.config.keys import as_keys, comparable, flatten, marks_of
from unet3d.config.schema import LINEAR_SCALE, Config
from unet3d.config.types import Mark
from unet3d.config.user_keys import is_within
from unet3d.runtime.plugins import TARGET

# How it was trained. Fine-tuning inherits these only if no experiment is named.
_RECIPE = (
    *("train.optimizer", "train.lr", "train.lr_scaling", "train.betas", "train.weight_decay"),
    *("train.batch_size", "train.accumulation", "train.warmup_steps", "train.max_grad_norm"),
    *("train.ema_decay", "data.augment", "diffusion.stratified", "diffusion.min_snr"),
    *("diffusion.sampler", "diffusion.sampling_steps", "diffusion.step_placement"),
    *("diffusion.autoguidance", "condition.drop_probability", "condition.guidance"),
    *("condition.regions", "autoencoder.patch", "autoencoder.edge_weight", "autoencoder.kl_weight"),
    *("cascade.patch", "cascade.batch_size", "cascade.lr", "cascade.sampling_steps"),
)
# What gives the weights their meaning: the grid, scale, schedule, space and condition.
_MEANING = (
    *("data.modality", "data.channels", "data.source_modality", "data.window", "data.intensity"),
    *("data.shape", "data.spacing", "data.spacing_tolerance", "data.patch", "data.crop"),
    *("data.crop_margin", "data.labels", "data.label_names", "diffusion", "condition"),
    *("data.pooling", "atlas", "cascade.factors", "cascade.widths", "cascade.blocks"),
    *("space.name", "space.factors", "space.detail_gain", "space.autoencoder", "train.part"),
)


def is_recipe(key: str) -> bool:
    return is_within(key, _RECIPE)


def gives_meaning(key: str) -> bool:
    return is_within(key, _MEANING) and not is_recipe(key)


def spec_of(config: Config, shift: float) -> dict[str, Any]:
    """`shift` is the schedule's, which the config may leave to the grid. No path is kept."""
    keys = comparable(as_keys(config)) | {"diffusion.shift": shift}
    return {
        key: value
        for key, value in keys.items()
        if gives_meaning(key) or is_recipe(key) or key == "model._target_"
        if Mark.PATH not in marks_of(key)
    }


def scale_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Return the window and the intensity scale in an export's index or an autoencoder's config."""
    keys = flatten(record.get("intensity") or {TARGET: LINEAR_SCALE}, "data.intensity.")
    return keys | ({"data.window": record["window"]} if record.get("window") else {})
