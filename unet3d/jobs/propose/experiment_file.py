"""Write a proposed config as an experiment file: a packaged recipe, and what departs from it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.config.user_keys import user_keys_of, is_within
from unet3d.config.files import GROUPS, choices
from unet3d.config.keys import as_keys, marks_of
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.config.types import Mark

# These are written even where the recipe has the same value, so that they are easy to change.
_ALWAYS_WRITTEN = (
    *("format_version", "data.root", "data.shape", "data.spacing", "data.spacing_tolerance"),
    *("data.window", "data.augment", "data.intensity", "train.steps", "train.batch_size"),
    *("train.validate_every", "train.quality_samples", "train.preview_every"),
)
_COMMENTS = {
    "data.shape": "depth, height, width",
    "data.spacing": "mm: the middle of each scan is cropped or padded. null: it is resized whole.",
    "data.spacing_tolerance": "an axis within this share of the spacing is not interpolated",
    "data.window": "values outside it are clipped",
    "data.augment.flip_probability": "0 where left and right differ, as in the chest and abdomen",
    "data.augment.affine_probability": "small turns, stretches and shifts, against copying",
    "data.intensity.air_margin": "keeps flat air flat",
    "model.down_block_types": "a level is 2D while slices are at least twice as thick as pixels",
    "model.factors": "the voxels in a block of the network's coarse level",
    "cascade": "`model` and `train` are the base model's, on a coarser grid. See docs/cascade.md.",
    "cascade.factors": "depth, height, width of each stage, coarsest first",
    "train.minutes": "the clock ends the run then, if its steps have not",
    "train.batch_size": "for each process",
    "train.quality_samples": "scored and screened for copies at each validation",
    "hardware.precision": "on another machine, use auto",
    "hardware.threads": "`accelerate launch` alone would use one",
}


def _yaml(value: object) -> str:
    """JSON is YAML. `${` would start an interpolation, and YAML needs a dot in 1e-05."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    if isinstance(value, str):
        return json.dumps(value.replace("${", "\\${"), ensure_ascii=False)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_yaml(key)}: {_yaml(each)}' for key, each in value.items())}}}"
    return f"[{', '.join(map(_yaml, value))}]" if isinstance(value, list) else json.dumps(value)


def _lines(keys: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that start with `prefix` as nested YAML."""
    inside = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    indent = "  " * prefix.count(".")
    for name in dict.fromkeys(key.partition(".")[0] for key in inside):
        key = prefix + name
        comment = f" # {_COMMENTS[key]}" if key in _COMMENTS else ""
        if not prefix:
            yield ""
        if key in keys:
            yield f"{indent}{name}: {_yaml(keys[key])}{comment}"
        else:
            yield f"{indent}{name}:{comment}"
            yield from _lines(keys, f"{key}.")


def _from_anywhere(key: str, value: Any) -> Any:
    is_path = value and Mark.PATH in marks_of(key)
    return str(Path(value).expanduser().absolute()) if is_path else value


def experiment_yaml(
    recipe: str,
    config: Config,
    overrides: Sequence[str] = (),
    config_dir: Path | None = None,
    remarks: Sequence[str] = (),
) -> str:
    """Return a file that composes to `config`. `overrides` are those that the audit was given."""
    groups, others = {"data": "folder"}, []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key not in GROUPS or value not in choices(key):
            others.append(override)
        elif key != "experiment":  # It stays a group, which the training command can override.
            groups[key] = value
    composed = load_config([f"experiment={recipe}", *(f"{k}={v}" for k, v in groups.items())])
    before, stated = as_keys(composed), user_keys_of(others, config_dir)
    # In fine-tuning, a key that is left out would be the source's, and not the recipe's.
    always = (*_ALWAYS_WRITTEN, "data") if config.train.init_from else _ALWAYS_WRITTEN
    written = {
        key: _from_anywhere(key, value)
        for key, value in as_keys(config).items()
        if key in stated or is_within(key, always) or value != before.get(key, ...)
    }
    if (
        config.train.epochs is not None
    ):  # A file's steps would otherwise replace the recipe's epochs.
        written["train.epochs"] = config.train.epochs
    lines = [
        "# @package _global_",
        "# Proposed by `unet3d audit`.",
        *(f"# {remark}" for remark in remarks),
        "defaults:",
        f"  - {recipe} # the recipe",
        "  - _self_",
        *(f"  - override /{group}: {choice}" for group, choice in groups.items()),
        *_lines(written),
    ]
    return "\n".join(lines) + "\n"
