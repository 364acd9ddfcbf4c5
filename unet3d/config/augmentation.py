"""A generator is told how each example was augmented, or its samples would be augmented too."""

from collections.abc import Mapping
from typing import Any

from unet3d.config.chosen import Chosen
from unet3d.runtime.errors import InputError

_TELL = "data.augment.tell_model"
_CHANCES = [f"data.augment.{name}_probability" for name in ("flip", "zoom", "affine")]


def _trains_a_generator(keys: Mapping[str, Any]) -> bool:
    """An autoencoder, a lesion model and a cascade's stages take their anatomy from their input."""
    is_local = keys["condition.name"] == "lesion" or keys["cascade.coarse"]
    return keys["train.part"] != "autoencoder" and not is_local


def with_told_augmentation(
    keys: Mapping[str, Any], begun: Mapping[str, Any], chosen: Chosen
) -> dict[str, Any]:
    """`begun` holds the stored keys of a run that resumes, which goes on as it began."""
    is_untold = not keys[_TELL] and any(keys[key] for key in _CHANCES)
    if not (is_untold and _trains_a_generator(keys)) or begun.get(_TELL) is False:
        return dict(keys)
    if _TELL in chosen:
        raise InputError(
            f"{_TELL} is false, so the samples would be mirrored and zoomed as the examples are. "
            f"Use {_TELL}=true, or {' '.join(f'{key}=0' for key in _CHANCES if keys[key])}."
        )
    return {**keys, _TELL: True}
