"""What the model is told besides the noisy volume."""

from collections.abc import Mapping
from typing import Any

from unet3d.conditioning.classes import ByClass
from unet3d.conditioning.inpaint import Inpainting
from unet3d.conditioning.masks import ByMask, Joint
from unet3d.conditioning.none import Conditioner
from unet3d.errors import InputError
from unet3d.structs import Space, Vocabulary

CONDITIONERS: dict[str, type[Conditioner]] = {
    "none": Conditioner,
    "mask": ByMask,
    "joint": Joint,
    "class": ByClass,
    "inpaint": Inpainting,
}


def make_conditioner(
    settings: Mapping[str, Any], vocabulary: Vocabulary, space: Space
) -> Conditioner:
    """`settings` is the config's `condition` section."""
    options = dict(settings)
    if (name := options.pop("name")) not in CONDITIONERS:
        raise InputError(f"Unknown condition {name!r}. Use {', '.join(CONDITIONERS)}.")
    return CONDITIONERS[name](space, vocabulary, **options)
