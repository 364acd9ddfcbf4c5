"""A model that inserts new lesions into scans."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unet3d.data.geometry.grid import on_grid
from unet3d.kinds.lesions.library import LesionLibrary
from unet3d.data.modality import Units
from unet3d.data.sample import Sample
from unet3d.diffusion.sampling import Edit
from unet3d.origin import Origin
from unet3d.kinds.lesions.placement import Host, LesionPlacer, NoRoomError
from unet3d.pipeline.inputs.placing import PlacedInputs
from unet3d.pipeline.inputs.prompt import Image, Insertion, Prompt, Range
from unet3d.pipeline.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import MASK, REGION, SCAN, Batch


class LesionPipeline(VolumePipeline):
    """It chooses a shape and a place for each lesion, and then inpaints the lesion there."""

    @cached_property
    def library(self) -> LesionLibrary:
        return LesionLibrary.from_json(self.denoiser.conditioner.fitted)

    @property
    def placer(self) -> LesionPlacer:
        conditioner, block = self.denoiser.conditioner, self.unet.config["factors"]
        return LesionPlacer(conditioner, self.preprocessing, self.geometry, self.library, block)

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
        prompt = Prompt(inputs, insertion=Insertion.of(volume, contrast, within))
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
        insertion, library = prompt.insertion or Insertion(), self.library
        spellings = (library.name.casefold(), str(library.labels[library.name]))
        if insertion.name is not None and insertion.name.casefold() not in spellings:
            raise InputError(f"{does}, and --insert is {insertion.name!r}. Train a model for that.")
        if insertion.within and MASK not in prompt.inputs:
            raise InputError("--within names a label of the scans' masks. Give --masks.")
        return self.placer.place(prompt, numpy_generator(settings.seed, "lesion", index))

    def prepare_in(
        self, host: Host, insertion: Insertion, settings: SamplingSettings, index: int
    ) -> PlacedInputs:
        """Place a lesion in a cached case, for previews and evaluation."""
        rng = numpy_generator(settings.seed, "lesion", index)
        frame = self.placer.frame_in(host, insertion, rng)
        return PlacedInputs(frame, frame.tensors, [Origin()], [Origin()])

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
        settings, host = self.sampling_settings(seed, steps), Host("", scan, Units(), labels)
        try:
            placed = self.prepare_in(host, Insertion((smallest / 2, median)), settings, index)
        except NoRoomError:
            return Sample(scan.voxels, scan.affine)
        sample = placed.restore(self.generate(settings, [placed], [index])[0])
        assert sample.labels is not None
        return replace(sample, labels=sample.labels * ~old)
