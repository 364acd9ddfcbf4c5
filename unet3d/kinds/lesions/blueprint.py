"""The parts of a run that learns to draw lesions into scans."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from unet3d.config.build import Blueprint
from unet3d.config.data import intensity_scale
from unet3d.data.vocabulary import show_labels
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.kinds.lesions.pipeline import LesionPipeline
from unet3d.runtime.errors import InputError
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat


@dataclass(frozen=True)
class LesionBlueprint(Blueprint):
    library: LesionLibrary | None = None

    width_key = "model.widths"
    method = "inpainting of lesions, on patches"
    pipeline_class = LesionPipeline
    is_local = True
    patches_prefer = "labels"

    def fit(self, folder: Path, device: torch.device, group: Group, heartbeat: Heartbeat) -> Self:
        cohort = self.cases
        found = {name: value for name, value in cohort.vocabulary.labels.items() if value}
        if len(found) > 1:
            raise InputError(
                f"A model inserts one kind of lesion, and the masks hold {show_labels(found)}. "
                "Choose one with data.labels, or with `unet3d audit --insert`."
            )
        scale, (name,) = intensity_scale(self.config.data), found
        library = LesionLibrary.of(cohort.training, name, cohort.label_names, scale)
        return replace(self, library=library)

    @cached_property
    def conditioner(self) -> Conditioner:
        conditioner = super().conditioner
        conditioner.fitted = self.library and self.library.as_json()
        return conditioner

    def error_meter(self, task: Any) -> None:
        """The meter compares whole volumes, and this model draws only lesions."""
