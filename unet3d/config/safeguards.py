"""What a new generator gets so that its samples are right, whichever recipe it follows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unet3d.config.schema import STRETCHED_SCALE
from unet3d.config.source_model import SourceModel
from unet3d.config.user_keys import UserKeys
from unet3d.runtime.errors import InputError
from unet3d.structs import AIR_MARGIN

_TELL = "data.augment.tell_model"
_SCALE, _MARGIN = "data.intensity._target_", "data.intensity.air_margin"
_CHANCES = [f"data.augment.{name}_probability" for name in ("flip", "zoom", "affine")]


def _trains_a_generator(keys: Mapping[str, Any]) -> bool:
    """An autoencoder, a lesion model and a cascade's stages take their anatomy from their input."""
    is_local = keys["condition.name"] == "lesion" or keys["cascade.coarse"]
    return keys["train.part"] != "autoencoder" and not is_local


def hides_augmentation(keys: Mapping[str, Any]) -> bool:
    return not keys[_TELL] and any(keys[key] for key in _CHANCES) and _trains_a_generator(keys)


def with_told_augmentation(
    keys: Mapping[str, Any], begun: Mapping[str, Any], chosen: UserKeys
) -> dict[str, Any]:
    """Tell the model how each example was augmented, or its samples would be augmented too.

    `begun` holds the stored keys of a run that resumes, which goes on as it began.
    """
    if not hides_augmentation(keys) or begun.get(_TELL) is False:
        return dict(keys)
    if _TELL in chosen:
        raise InputError(
            f"{_TELL} is false, so the samples would be mirrored and zoomed as the examples are. "
            f"Use {_TELL}=true, or {' '.join(f'{key}=0' for key in _CHANCES if keys[key])}."
        )
    return {**keys, _TELL: True}


def with_air_margin(keys: Mapping[str, Any], begun: Mapping[str, Any]) -> dict[str, Any]:
    """Give a stretched scale its margin, unless the run must keep a scale that is already in use.

    A recipe cannot state it, since it would then be passed to any other class that a user names.
    """
    if _MARGIN in keys or keys[_SCALE] != STRETCHED_SCALE or keys["data.modality"] != "ct":
        return dict(keys)
    is_latent = keys["space.name"] == "latent" and keys["train.part"] != "autoencoder"
    if _SCALE in begun:
        margin = begun.get(_MARGIN)
    elif keys["cascade.coarse"]:
        margin = SourceModel(Path(str(keys["cascade.coarse"])).expanduser()).keys.get(_MARGIN)
    elif keys["train.init_from"] or is_latent or keys["condition.name"] == "lesion":
        margin = None  # The first two have inherited theirs, and the last draws no air.
    else:
        margin = AIR_MARGIN
    return dict(keys) if margin is None else {**keys, _MARGIN: margin}
