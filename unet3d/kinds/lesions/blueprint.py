"""The parts of a run that learns to draw lesions into scans."""

from functools import cached_property
from typing import Any

from unet3d.config.build.blueprint import Blueprint
from unet3d.config.data import intensity_scale
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.data.vocabulary import show_labels
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.kinds.lesions.pipeline import LesionPipeline
from unet3d.runtime.errors import InputError
from unet3d.structs import Vocabulary


class LesionBlueprint(Blueprint):
    width_key = "model.widths"
    pipeline_class = LesionPipeline
    is_local = True
    patches_prefer = "lesions"

    @property
    def method(self) -> str:
        return "inpainting of lesions, on patches"

    @cached_property
    def conditioner(self) -> Conditioner:
        if self.cohort is None:
            return make_conditioner(self.condition_settings(), Vocabulary())
        cohort = self.cohort
        found = {name: value for name, value in cohort.vocabulary.labels.items() if value}
        if len(found) > 1:
            raise InputError(
                f"A model inserts one kind of lesion, and the masks hold {show_labels(found)}. "
                "Choose one with data.labels, or with `unet3d audit --insert`."
            )
        scale, (name,) = intensity_scale(self.config.data), found
        library = LesionLibrary.of(cohort.training, name, cohort.label_names, scale)
        settings = self.condition_settings() | {"fitted": library.as_json()}
        return make_conditioner(settings, cohort.vocabulary)

    def error_meter(self, task: Any) -> None:
        """The meter compares whole volumes, and this model draws only lesions."""
