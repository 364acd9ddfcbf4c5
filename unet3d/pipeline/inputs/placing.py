"""The one path from a user's inputs to the tensors that a model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from unet3d.data.geometry.grid import MUCH_COARSER, centred_affine, spacing_of, to_ras
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.numbers import parse_number
from unet3d.data.preparation import checks, masks
from unet3d.data.preparation.preprocess import Preprocessing, in_units, place_image
from unet3d.data.sample import Sample
from unet3d.data.stream.augment import deform
from unet3d.data.vocabulary import class_index, label_indices, require_known, show_labels
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.origin import Origin
from unet3d.pipeline.inputs.cropping import cropped
from unet3d.pipeline.inputs.steps import Frame, batch_of_one
from unet3d.pipeline.inputs.prompt import Image, Prompt
from unet3d.pipeline.inputs.reading import Input, open_image, open_mask, open_own_labels
from unet3d.pipeline.inputs.scan import OWN_MASK, ScanFrame
from unet3d.pipeline.inputs.source import SourceFrame
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, REGION, SCAN, SOURCE, Geometry, Kind, Tensors, Volume

_LABEL_MAPS = (MASK, REGION, OWN_MASK)


@dataclass(frozen=True)
class PlacedInputs:
    """The inputs of one sample, checked and on its frame."""

    frame: Frame
    tensors: Tensors  # Each is a batch of one.
    images: Sequence[Origin] = ()  # The origins of the images among them.
    masks: Sequence[Origin] = ()
    notices: Sequence[str] = field(default_factory=list)
    own_labels: Volume | None = None  # Those of the scan or the source, in RAS.

    def restore(self, sample: Sample) -> Sample:
        """Move a sample from the frame to the grid of the user's image."""
        restored = self.frame.restore(sample)
        if self.own_labels is not None:
            labels = self.frame.on_output_grid(self.own_labels)
            if restored.labels is not None:  # The model's labels hold only where it has drawn.
                assert isinstance(self.frame, ScanFrame)
                labels = np.where(self.frame.output_region, restored.labels, labels)
            restored = replace(restored, labels=labels)
        return cropped(restored, self.frame.kept) if self.frame.kept else restored


@dataclass(frozen=True)
class InputPlacer:
    conditioner: Conditioner
    settings: Preprocessing
    geometry: Geometry

    def place(self, prompt: Prompt, rng: np.random.Generator | None = None) -> PlacedInputs:
        """Read, check and resample a prompt's inputs. `rng` draws its deformation, if any."""
        images = self._open(prompt.inputs)
        settings = self._settings_for(images)
        label_maps = {name: self._label_map(name, images) for name in _LABEL_MAPS if name in images}
        if prompt.deformation:
            assert rng is not None
            label_maps[MASK] = deform(label_maps[MASK], prompt.deformation, rng)
        frame = self._frame(images, label_maps, prompt.extension, settings)

        tensors = self._classes_and_numbers(prompt.inputs) | frame.tensors
        for name, image in images.items():
            if name == MASK:
                tensors[name] = self._mask_on(frame, label_maps[MASK])
            elif name not in (SCAN, SOURCE, *_LABEL_MAPS):
                tensors[name] = self._image_on(frame, name, image)

        notices = frame.notices + self.segment_notices(images)
        if MASK in label_maps and MASK in self.conditioner.needs:
            notices += self._lacking_labels(images[MASK].subject, label_maps[MASK])
        if isinstance(frame, ScanFrame):
            notices += self._resolution_notices(frame, next(iter(images.values())))
        mask_origins = [images[name].volume.origin for name in label_maps]
        own_labels = None
        if self.keeps_labels(prompt):
            own_labels = label_maps.get(OWN_MASK) or label_maps.get(MASK)
            if own_labels is None and (given := self._labels_of_sample(prompt.inputs)):
                own_labels = to_ras(masks.as_labels(given.subject, given.volume))
                mask_origins.append(given.volume.origin)
            if isinstance(frame, ScanFrame):
                notices += self._label_notices(frame, own_labels)
        image_origins = [each.volume.origin for n, each in images.items() if n not in label_maps]
        return PlacedInputs(frame, tensors, image_origins, mask_origins, notices, own_labels)

    def from_cohort(self, tensors: Tensors) -> PlacedInputs:
        """Wrap inputs that were drawn from a cached case, which counts as a patient's."""
        kinds = [self.conditioner.kind_of(name) for name in self.conditioner.needs]
        images = [Origin() for kind in kinds if kind == Kind.IMAGE]
        label_maps = [Origin() for kind in kinds if kind == Kind.LABEL_MAP]
        return PlacedInputs(Frame(self.settings, self.geometry), tensors, images, label_maps)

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
        labels, settings = self.conditioner.vocabulary.labels, self.settings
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
            if name in _LABEL_MAPS:
                opened[name] = self.open_label_map(name, inputs[name])
            elif self.conditioner.kind_of(name) == Kind.IMAGE:
                opened[name] = open_image(name, inputs[name], self.geometry, self.settings.trust)
        return opened

    def _labels_of_sample(self, inputs: Mapping[str, Any]) -> Input | None:
        if self.conditioner.gives_labels:  # They may be numbered otherwise than the model's.
            return None
        name = SOURCE if SOURCE in inputs else SCAN
        return open_own_labels(name, inputs[name], self.geometry, self.settings.trust)

    @staticmethod
    def segment_notices(images: Mapping[str, Input]) -> list[str]:
        if unknown := [segment for each in images.values() for segment in each.unknown_segments]:
            return [f"The model has no label for {', '.join(unknown)}: it is background."]
        return []

    def _lacking_labels(self, subject: object, mask: Volume) -> list[str]:
        vocabulary, present = self.conditioner.vocabulary, masks.label_values(mask)
        absent = set(vocabulary.always).difference(present)
        if lacking := {name: value for name, value in vocabulary.labels.items() if value in absent}:
            return [
                f"{subject} lacks {show_labels(lacking)}, which every training mask has. The model "
                "has never seen such a mask, so add the label."
            ]
        return []

    def _resolution_notices(self, frame: ScanFrame, first: Input) -> list[str]:
        own, model = spacing_of(to_ras(first.volume).affine), spacing_of(frame.affine)
        if max(np.divide(model, own)) < MUCH_COARSER:
            return []
        sizes = " x ".join(f"{each:.2g}" for each in self.geometry.spacing[::-1])
        return [
            f"The model's voxels, of about {sizes} mm, are much larger than its inputs', so "
            "what it draws is interpolated, and has no finer detail. For that, train a cascade: "
            "`unet3d audit --cascade`."
        ]

    def _label_notices(self, frame: ScanFrame, own_labels: Volume | None) -> list[str]:
        """Warn of each way in which a changed scan may not fit its labels."""
        if not self.conditioner.gives_labels:
            if own_labels is None:
                return []
            return [
                "The samples keep their scans' labels. Where the model changes the anatomy, those "
                "no longer fit."
            ]
        if own_labels is None:
            return [
                "Outside the region, the labels are the model's guess. To keep the scans' own, "
                "give --masks."
            ]
        if not frame.on_output_grid(own_labels)[~frame.output_region].any():
            return [
                "A mask has no label outside its region, so whatever its scan shows there is "
                "background. If the scan has labels of its own, add them to the mask."
            ]
        return []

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

    def _frame(
        self,
        images: Mapping[str, Input],
        label_maps: Mapping[str, Volume],
        extension: Mapping[str, float],
        settings: Preprocessing,
    ) -> Frame:
        conditioner, geometry = self.conditioner, self.geometry
        if SOURCE in images:
            frame = SourceFrame(images[SOURCE], conditioner.source_degradation, settings, geometry)
            for name, mask in label_maps.items():
                frame.require_overlap(images[name].subject, mask)
            return frame
        if not images:
            return Frame(settings, geometry)
        return ScanFrame(images, label_maps, extension, conditioner.vocabulary, settings, geometry)

    def _classes_and_numbers(self, inputs: Mapping[str, Any]) -> Tensors:
        tensors = {}
        for name, value in inputs.items():
            kind = self.conditioner.kind_of(name)
            if kind == Kind.CLASS:
                tensors[name] = torch.tensor([class_index(value, self.conditioner.vocabulary)])
            elif kind == Kind.NUMBER:
                tensors[name] = torch.tensor([parse_number("The input", name, value)])
        return tensors

    def _mask_on(self, frame: Frame, mask: Volume) -> torch.Tensor:
        placed = resample_labels(frame.oriented(mask), frame.affine, frame.settings.shape)
        return torch.from_numpy(label_indices(placed.voxels, self.conditioner.vocabulary))[None]

    def _image_on(self, frame: Frame, name: str, image: Input) -> torch.Tensor:
        volume = frame.oriented(in_units(name, image.subject, image.volume, frame.settings))
        return batch_of_one(place_image(name, image.subject, volume, frame.affine, frame.settings))
