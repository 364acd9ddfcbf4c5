"""Open and check all the inputs of one sample."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from unet3d.data.geometry.grid import centred_affine, to_ras
from unet3d.data.preparation import checks, masks
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.stream.augment import deform
from unet3d.data.vocabulary import require_known
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.origin import Origin
from unet3d.pipeline.inputs.prompt import Image, Prompt
from unet3d.pipeline.inputs.reading import Input, open_image, open_mask, open_own_labels
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, REGION, SCAN, SOURCE, Geometry, Kind, Volume

OWN_MASK = "scan's mask"  # It is kept, and may say where to crop. The model is not shown it.
LABEL_MAPS = (MASK, REGION, OWN_MASK)


@dataclass(frozen=True)
class GivenInputs:
    prompt: Prompt
    opened: Mapping[str, Input]  # The one whose grid the sample gets comes first.
    label_maps: Mapping[str, Volume]  # Those among them, in RAS.
    kept_labels: Volume | None  # Those of the scan or the source, if the sample keeps them.
    mask_origins: list[Origin]
    conditioner: Conditioner
    settings: Preprocessing
    geometry: Geometry

    @property
    def image_origins(self) -> list[Origin]:
        return [each.volume.origin for name, each in self.opened.items() if name not in LABEL_MAPS]

    @property
    def notices(self) -> list[str]:
        if unknown := [name for each in self.opened.values() for name in each.unknown_segments]:
            return [f"The model has no label for {', '.join(unknown)}: it is background."]
        return []

    def require_overlap(self, image: Volume) -> None:
        for name, labels in self.label_maps.items():
            masks.check_overlap(self.opened[name].subject, labels, image)


@dataclass(frozen=True)
class InputReader:
    conditioner: Conditioner
    settings: Preprocessing
    geometry: Geometry
    labels: Mapping[str, int] | None = None  # Of named segments. By default, the condition's.

    def read(self, prompt: Prompt, rng: np.random.Generator | None = None) -> GivenInputs:
        """`rng` draws the prompt's deformation, if it has one."""
        opened = self._open(prompt.inputs)
        settings = self._settings_for(opened)
        maps = {name: self._label_map(name, opened) for name in LABEL_MAPS if name in opened}
        if prompt.deformation:
            assert rng is not None
            maps[MASK] = deform(maps[MASK], prompt.deformation, rng)
        kept, origins = None, [opened[name].volume.origin for name in maps]
        if self.keeps_labels(prompt):
            kept = maps.get(OWN_MASK) or maps.get(MASK)
            if kept is None and (own := self._labels_of_sample(prompt.inputs)):
                kept = to_ras(masks.as_labels(own.subject, own.volume))
                origins.append(own.volume.origin)
        described = self.conditioner, settings, self.geometry
        return GivenInputs(prompt, opened, maps, kept, origins, *described)

    def keeps_labels(self, prompt: Prompt) -> bool:
        """Say whether the result keeps the labels of its scan or its source.

        A model that gives labels replaces them wherever it draws, so it keeps only those around
        a region.
        """
        given = prompt.inputs
        if self.conditioner.gives_labels:
            return SCAN in given and (REGION in given or bool(prompt.extension))
        return SCAN in given or SOURCE in given

    def require_crop_mask(self, inputs: Mapping[str, Any]) -> None:
        crops_to_mask = SCAN in inputs and self.settings.crop_structures
        lacks_mask = crops_to_mask and MASK not in (*inputs, *self.conditioner.needs)
        if lacks_mask and not isinstance(inputs[SCAN], torch.Tensor | np.ndarray):
            raise InputError(
                f"The model was trained on scans cropped to a mask, by data.crop="
                f"{self.settings.crop}. Give each scan's mask (--masks)."
            )

    def open_label_map(self, name: str, image: Image) -> Input:
        """Open a mask or a region. Named segments get the values that they had in training."""
        labels, settings = self.labels or self.conditioner.vocabulary.labels, self.settings
        if name == REGION:
            labels = {}
        elif settings.crop and settings.crop_label and not labels:
            labels = {settings.crop: settings.crop_label}
        return open_mask(name, image, labels, self.geometry, settings.trust)

    def _open(self, inputs: Mapping[str, Any]) -> dict[str, Input]:
        """Open the images and masks. The one whose grid the sample gets comes first."""
        order = dict.fromkeys([SOURCE, SCAN, MASK, *self.conditioner.reads, *inputs])
        opened = {}
        for name in filter(inputs.__contains__, order):
            if name in LABEL_MAPS:
                opened[name] = self.open_label_map(name, inputs[name])
            elif self.conditioner.kind_of(name) == Kind.IMAGE:
                opened[name] = open_image(name, inputs[name], self.geometry, self.settings.trust)
        return opened

    def _labels_of_sample(self, inputs: Mapping[str, Any]) -> Input | None:
        if self.conditioner.gives_labels:  # They may be numbered otherwise than the model's.
            return None
        name = SOURCE if SOURCE in inputs else SCAN
        return open_own_labels(name, inputs[name], self.geometry, self.settings.trust)

    def _settings_for(self, images: Mapping[str, Input]) -> Preprocessing:
        """A bare array is already cropped, so then nothing is cropped again."""
        if not images or SOURCE in images:
            return self.settings
        first, geometry = next(iter(images.values())), self.geometry
        checks.check_grid(first.subject, first.volume)
        if not any(image.is_array for image in images.values()):
            return self.settings
        affine = centred_affine(geometry.shape, geometry.spacing)
        is_on_grid = np.allclose(first.volume.affine, affine, atol=1e-2)
        if first.volume.shape != geometry.shape or not is_on_grid:
            raise InputError(
                f"{first.subject} is not on the model's grid, so an array cannot be placed in it. "
                "Give every input as a file or a nibabel image, or every one as an array."
            )
        return replace(self.settings, crop=None, spacing=None)

    def _label_map(self, name: str, images: Mapping[str, Input]) -> Volume:
        """Return a mask's labels in RAS. If a scan is given, the mask must be that scan's."""
        subject, alignment = images[name].subject, self.settings.mask_alignment
        mask = masks.as_labels(subject, images[name].volume)
        if SCAN in images:
            mask, doubt = masks.align_mask(subject, mask, images[SCAN].volume, alignment)
            if doubt and alignment != "world":
                found = doubt.finding.found
                raise InputError(f"{subject}: {found}. Save it with the scan's header and shape.")
        else:
            mask = to_ras(mask)
        if name == MASK:
            require_known(subject, masks.label_values(mask), self.conditioner.vocabulary)
        return mask
