"""The values that earlier releases filled in, which a run that began with them keeps.

Whoever changes a value in configs/ lists the old one here. tests/config/test_former.py checks that.
"""

from collections.abc import Collection, Mapping
from typing import Any

from unet3d.config.user_keys import is_within

# What config.yaml said. For a new key, the value that means what runs did before it existed.
FORMER_DEFAULTS: dict[str, Any] = {
    "data.augment.tell_model": False,
    "diffusion.shift": 1.0,
}
# What the packaged experiments said, or took from config.yaml.
_FORMER_RECIPES: dict[str, list[Any]] = {
    "data.augment.flip_probability": [0.5],
    "data.augment.zoom_probability": [0.5],
    "train.checkpoint_every": [1000],
    "train.validate_every": [1000],
    "train.preview_every": [2000],
    "train.epochs": [None],
    "train.steps": [20_000, 40_000],
    "train.warmup_steps": [200, 500],
    "data.intensity._target_": ["unet3d.IntensityScale"],
}


def with_former_values(
    keys: Mapping[str, Any], stored: Mapping[str, Any], typed: Collection[str]
) -> dict[str, Any]:
    """Return the keys of a run that resumes. The user has set those in `typed`, and they stand."""
    result = dict(keys)
    former = [*FORMER_DEFAULTS.items()]
    former += [(key, value) for key, values in _FORMER_RECIPES.items() for value in values]
    for key, value in former:
        if key in stored and stored[key] == value and not is_within(key, typed):
            result[key] = value
    return result
