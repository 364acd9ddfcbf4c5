"""The packaged conditions, and how a config's `condition` section becomes one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unet3d.diffusion.conditions.base import Conditioner
from unet3d.diffusion.conditions.classes import ByClass
from unet3d.diffusion.conditions.inpaint import Inpainting
from unet3d.diffusion.conditions.lesions import LesionInpainting
from unet3d.diffusion.conditions.masks import ByMask, Joint, LabelHead
from unet3d.diffusion.conditions.super_resolution import Normalise, SuperResolution
from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import TARGET, arguments_for, find_class
from unet3d.structs import MASK, RESERVED_NAMES, STAGE, Kind, Vocabulary, Window

CONDITIONERS: dict[str, type[Conditioner]] = {
    "none": Conditioner,
    "mask": ByMask,
    "joint": Joint,
    "class": ByClass,
    "inpaint": Inpainting,
    "lesion": LesionInpainting,
}
_SHARED_KEYS = ("name", "drop_probability", "guidance", "regions", "label_head", "fitted", STAGE)


def _class_of(settings: Mapping[str, Any]) -> type[Conditioner]:
    if settings.get(TARGET):
        return find_class("condition", settings[TARGET], Conditioner)
    if settings["name"] == "joint" and settings.get("label_head"):
        return LabelHead
    if settings["name"] not in CONDITIONERS:
        raise InputError(f"Unknown condition {settings['name']!r}. Use {', '.join(CONDITIONERS)}.")
    return CONDITIONERS[settings["name"]]


def make_conditioner(
    settings: Mapping[str, Any],
    vocabulary: Vocabulary,
    window: Window = Conditioner.window,
    normalise: Normalise | None = None,
) -> Conditioner:
    """Build the config's `condition` section. What `fit` returned lies under "fitted"."""
    kind = _class_of(settings)
    conditioner = kind(**arguments_for("condition", kind, settings, _SHARED_KEYS))
    reads = dict(conditioner.reads)
    if (
        not set(reads.values()) <= set(Kind)
        or reads.keys() & RESERVED_NAMES
        or list(reads.values()).count(Kind.CLASS) > 1
        or any((name == MASK) != (reads[name] == Kind.LABEL_MAP) for name in reads)
    ):
        raise InputError(
            f"condition.{TARGET}: {kind.__name__}.reads is {reads}. Give each name a unet3d.Kind, "
            f"read at most one class, call the label map {MASK!r}, and avoid the names "
            f"{', '.join(sorted(RESERVED_NAMES))}."
        )
    conditioner.vocabulary = replace(vocabulary, reads={k: Kind(v) for k, v in reads.items()})
    conditioner.window, conditioner.fitted = window, settings.get("fitted")
    if STAGE not in settings:
        return conditioner
    return SuperResolution(conditioner, settings[STAGE]["factors"], normalise)
