"""A model that inserts new lesions into scans."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unet3d.data.geometry.grid import on_grid
from unet3d.data.modality import Units
from unet3d.data.sample import Sample
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.conditions.base import Conditioner, Normalise
from unet3d.diffusion.sampling import Edit
from unet3d.kinds.lesions.condition import LesionInpainting
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.kinds.lesions.placement import Host, Insertion, Range, around_new_lesion, notices_for
from unet3d.pipeline.inputs.given import OWN_MASK, InputReader
from unet3d.pipeline.inputs.prompt import Image, Prompt
from unet3d.pipeline.inputs.steps import NoRoomError, PlacedInputs
from unet3d.pipeline.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import MASK, REGION, SCAN, Batch, Vocabulary, Window


class LesionPipeline(VolumePipeline):
    """It chooses a shape and a place for each lesion, and then inpaints the lesion there."""

    @classmethod
    def make_conditioner(
        cls,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        window: Window = Conditioner.window,
        normalise: Normalise | None = None,
    ) -> Conditioner:
        return make_conditioner(settings, vocabulary, window, LesionInpainting)

    @cached_property
    def library(self) -> LesionLibrary:
        return LesionLibrary.from_json(self.denoiser.conditioner.fitted)

    @property
    def reader(self) -> InputReader:
        return replace(super().reader, labels=self.library.labels)

    @property
    def inserted_label(self) -> str:
        return self.library.name

    def remove_patient_data(self) -> None:
        self.library = self.library.blended()
        self.register_to_config(
            condition=self.config["condition"] | {"fitted": self.library.as_json()}
        )

    def card_lines(self) -> list[str]:
        return [
            f"It inserts lesions with the label {self.library.name} into scans that you give it. "
            f"It holds the volumes and contrasts of {len(self.library.lesions)} real lesions, and "
            "outlines that are each a blend of several."
        ]

    def insert(
        self,
        scan: Image,
        mask: Image | None = None,
        *,
        volume: Range | float | None = None,
        contrast: Range | float | None = None,
        within: str | int | None = None,
        region: Image | None = None,
        seed: int = 0,
        index: int = 0,
        steps: int | None = None,
    ) -> Sample:
        """Return the scan with one new lesion, and its labels with that lesion added.

        Args:
            scan: A file, a nibabel image or a `Volume`.
            mask: The scan's own labels, numbered as in training. Without it, the scan is healthy.
            volume: In ml, as one number or a range. By default, the training lesions' range.
            contrast: The lesion's median less that of its surroundings, in HU or RU. By default,
                that of a training lesion in similar surroundings.
            within: The label of `mask` that is to hold the lesion.
            region: A mask of what may change in the scan.
            seed, index: Together they decide the lesion.
            steps: By default, the number stored with the pipeline.

        Raises:
            NoRoomError: No place in the scan takes such a lesion.
        """
        named = {SCAN: scan, MASK: mask, REGION: region}
        inputs = {name: value for name, value in named.items() if value is not None}
        prompt = Prompt(inputs, options={"volume": volume, "contrast": contrast, "within": within})
        settings = self.sampling_settings(seed, steps)
        placed = self.prepare(prompt, settings, index)
        for notice in placed.notices:
            warnings.warn(notice, stacklevel=2)
        (sample,) = self.generate(settings, [placed], [index], weights_digest(self.unet))
        return placed.restore(sample)

    def prepare(self, prompt: Prompt, settings: SamplingSettings, index: int) -> PlacedInputs:
        does = f"This model inserts a {self.library.name} into a scan"
        is_varied = prompt.deformation or prompt.extension or settings.strength < 1
        if is_varied or prompt.inputs.keys() - {SCAN, MASK, REGION}:
            raise InputError(f"{does}. Give no other input than --scans, --masks and --regions.")
        if SCAN not in prompt.inputs:
            raise InputError(f"{does}. Give a scan (--scans).")
        insertion, library = Insertion.of(prompt.options), self.library
        spellings = (library.name.casefold(), str(library.labels[library.name]))
        if (name := prompt.options.get("insert")) is not None and name.casefold() not in spellings:
            raise InputError(f"{does}, and --insert is {name!r}. Train a model for that.")
        if insertion.within and MASK not in prompt.inputs:
            raise InputError("--within names a label of the scans' masks. Give --masks.")
        inputs = {OWN_MASK if name == MASK else name: each for name, each in prompt.inputs.items()}
        given = self.reader.read(Prompt(inputs))
        host = Host.of(given, prompt.labels or library.labels)
        notices = notices_for(host, insertion, library, self.geometry) + given.notices
        placed = self.prepare_in(host, insertion, settings, index)
        return replace(placed, notices=notices, images=given.image_origins)

    def prepare_in(
        self, host: Host, insertion: Insertion, settings: SamplingSettings, index: int
    ) -> PlacedInputs:
        rng, block = numpy_generator(settings.seed, "lesion", index), self.unet.config["factors"]
        return around_new_lesion(host, insertion, self.library, self.scale, block, rng)

    def generate(
        self,
        settings: SamplingSettings,
        placed: Sequence[PlacedInputs],
        indices: Sequence[int],
        model: str | None = None,
        on_step: OnProgress = no_progress,
        generators: Sequence[torch.Generator] = (),
        noise: Tensor | None = None,
        edit: Edit | None = None,
    ) -> list[Sample]:
        if noise is not None:
            raise InputError("Each lesion has a box of its own size, so it takes no latents.")
        samples = []
        for at, (each, index) in enumerate(zip(placed, indices, strict=True)):
            own = generators[at : at + 1]
            samples += super().generate(settings, [each], [index], model, on_step, own, edit=edit)
        return samples

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Sample:
        """Insert one of the smaller lesions. Only that is labelled, so that pictures show it."""
        scan = on_grid(self.scale.denormalise(example.voxels[0].numpy()), self.geometry)
        old = example.inputs[MASK][0].numpy() > 0
        labels = old[0] * np.uint16(self.library.labels[self.library.name])
        smallest, median = np.percentile(self.library.column("ml"), (0, 50)).tolist()
        settings = self.sampling_settings(seed, steps)
        host = Host("", scan, Units(), labels, self.library.labels)
        try:
            placed = self.prepare_in(host, Insertion((smallest / 2, median)), settings, index)
        except NoRoomError:
            return Sample(scan.voxels, scan.affine)
        sample = placed.restore(self.generate(settings, [placed], [index])[0])
        assert sample.labels is not None
        return replace(sample, labels=sample.labels * ~old)
