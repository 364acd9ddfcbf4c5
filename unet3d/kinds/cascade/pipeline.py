"""A cascade: a super-resolution stage, and the coarser pipeline whose samples it enlarges.

The coarser pipeline is the base model, or itself a cascade. So to every caller a cascade is one
model on its last stage's grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unet3d.data.sample import File, Sample
from unet3d.data.vocabulary import label_indices
from unet3d.diffusion.conditions.base import Conditioner, Normalise
from unet3d.diffusion.sampling import Edit
from unet3d.kinds.cascade.condition import (
    COARSE,
    COARSE_NOISE,
    STAGE,
    SuperResolution,
    smooth_labels,
)
from unet3d.kinds.cascade.placement import over_coarse_scan
from unet3d.pipeline import export
from unet3d.pipeline.inputs.given import GivenInputs
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.pipeline.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import MASK, REGION, SCAN, SOURCE, Tensors, Vocabulary, Window

_COARSE_FOLDER = "coarse"  # Within an export.
_NO_PRIOR = (
    "A cascade has no single model of whole scans at its final resolution. Use its base model, in "
    "the run's folder stage-0 or the export's folder coarse."
)


class CascadePipeline(VolumePipeline):
    """Its own `unet` is the last stage's. Sampling settings are those of the base model."""

    coarse: VolumePipeline

    @classmethod
    def make_conditioner(
        cls,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        window: Window = Conditioner.window,
        normalise: Normalise | None = None,
    ) -> Conditioner:
        own = {key: value for key, value in settings.items() if key != STAGE}
        base = super().make_conditioner(own, vocabulary, window)
        return SuperResolution(base, settings[STAGE]["factors"], normalise)

    @property
    def stage(self) -> SuperResolution:
        assert isinstance(self.denoiser.conditioner, SuperResolution)
        return self.denoiser.conditioner

    @property
    def pipelines(self) -> list[VolumePipeline]:
        return [*self.coarse.pipelines, self]

    @property
    def noise_level(self) -> float:
        """The standard deviation of the noise that is added to a generated coarse volume."""
        return self.config["condition"][STAGE]["noise_level"]

    def lay_grid(self, given: GivenInputs) -> PlacedInputs:
        if SOURCE not in given.opened:
            return super().lay_grid(given)
        coarser = [each.geometry.shape for each in self.coarse.pipelines]
        entries = [np.floor_divide(self.geometry.shape, shape).tolist() for shape in coarser]
        return over_coarse_scan(given, entries)

    def sampling_settings(self, *arguments: Any, **options: Any) -> SamplingSettings:
        return self.coarse.sampling_settings(*arguments, **options)

    def _stage_settings(self, seed: int | str) -> SamplingSettings:
        return super().sampling_settings(seed, guidance=1.0)

    def step_count(self, settings: SamplingSettings, placed: PlacedInputs) -> int:
        own = super().step_count(self._stage_settings(settings.seed), placed)
        if self._source_enters_here(placed):
            return own
        return self.coarse.step_count(settings, self._on_coarse_grid(placed)) + own

    def _source_enters_here(self, placed: PlacedInputs) -> bool:
        source, coarse = placed.tensors.get(SOURCE), self._on_coarse_grid(placed)
        return source is not None and source.shape[2:] == coarse.shape

    def needs(self, prompt: Prompt) -> Sequence[str]:
        if {SCAN, REGION} & set(prompt.inputs):
            raise InputError(f"It cannot inpaint, vary or extend a scan. {_NO_PRIOR}")
        if SOURCE not in prompt.inputs:
            return self.coarse.needs(prompt)
        # The base model is then left out, so the user must give the labels that it would have.
        labels = [MASK] if self.stage.gives_labels else []
        return list(dict.fromkeys([SOURCE, *self.stage.needs, *labels]))

    def steering(self, prompt: Prompt) -> tuple[Prompt, Tensors]:
        return (prompt, {}) if SOURCE in prompt.inputs else self.coarse.steering(prompt)

    def require_prior(self) -> None:
        raise InputError(_NO_PRIOR)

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
        if noise is not None or edit is not None:
            raise InputError(f"It takes no latents or callback_on_step_end. {_NO_PRIOR}")
        placed = self._with_coarse(settings, placed, indices, on_step, generators)
        return self._enlarge(settings.seed, placed, indices, model, on_step, generators)

    def _with_coarse(
        self,
        settings: SamplingSettings,
        placed: Sequence[PlacedInputs],
        indices: Sequence[int],
        on_step: OnProgress = no_progress,
        generators: Sequence[torch.Generator] = (),
    ) -> list[PlacedInputs]:
        """Add each sample's coarse volume to its inputs, with its labels and its noise level."""
        if self._source_enters_here(placed[0]):  # A real scan has no faults for noise to hide.
            added = [{COARSE: p.tensors[SOURCE], COARSE_NOISE: torch.zeros(1)} for p in placed]
        else:
            smaller = [self._on_coarse_grid(each) for each in placed]
            samples = self.coarse.generate(settings, smaller, indices, None, on_step, generators)
            added = [self._as_inputs(sample, MASK not in placed[0].tensors) for sample in samples]
        if SOURCE in placed[0].tensors:  # It may show any part of the body, so it gets no position.
            added = [each | {"box": torch.zeros(1, 2, 3)} for each in added]
        return [replace(p, tensors=p.tensors | new) for p, new in zip(placed, added, strict=True)]

    def _enlarge(
        self,
        seed: int | str,
        placed: Sequence[PlacedInputs],
        indices: Sequence[int],
        model: str | None = None,
        on_step: OnProgress = no_progress,
        generators: Sequence[torch.Generator] = (),
    ) -> list[Sample]:
        """Run this stage alone, on the inputs that `_with_coarse` returned."""
        number = len(self.coarse.pipelines)
        generators = generators or [torch_generator(seed, "stage", number, at) for at in indices]
        noised = []
        for each, generator in zip(placed, generators, strict=True):
            coarse, level = each.tensors[COARSE], each.tensors[COARSE_NOISE]
            tensors = each.tensors | self.stage.with_noise(coarse, level, [generator])
            noised.append(replace(each, tensors=tensors))
        settings = self._stage_settings(seed)
        return super().generate(settings, noised, indices, model, on_step, generators)

    def _on_coarse_grid(self, placed: PlacedInputs) -> PlacedInputs:
        (depth, height, width), (a, b, c) = placed.shape, self.stage.factors
        shape = (depth // a, height // b, width // c)
        tensors = dict(placed.tensors)
        if MASK in tensors:  # The label nearest to each coarse voxel's middle, as in training.
            tensors[MASK] = tensors[MASK][..., a // 2 :: a, b // 2 :: b, c // 2 :: c]
        return replace(placed, shape=shape, tensors=tensors)

    def _as_inputs(self, sample: Sample, needs_labels: bool) -> dict[str, Tensor]:
        voxels = torch.from_numpy(self.scale.normalise(sample.voxels.astype(np.float32))).float()
        inputs = {COARSE: voxels[None], COARSE_NOISE: torch.tensor([self.noise_level])}
        if needs_labels and sample.labels is not None:
            vocabulary = self.stage.vocabulary
            labels = torch.from_numpy(label_indices(sample.labels, vocabulary))[None]
            inputs[MASK] = smooth_labels(labels, self.stage.factors, len(vocabulary.labels))
        return inputs

    def to(self, *arguments: Any, **options: Any) -> Self:
        self.coarse.to(*arguments, **options)
        return super().to(*arguments, **options)

    def save_pretrained(self, save_directory: File, *positional: Any, **options: Any) -> None:
        self.coarse.save_pretrained(Path(save_directory, _COARSE_FOLDER), *positional, **options)
        export.forget_paths(Path(save_directory, _COARSE_FOLDER))
        super().save_pretrained(save_directory, *positional, **options)

    def remove_patient_data(self) -> None:
        self.coarse.remove_patient_data()

    def card_lines(self) -> list[str]:
        base = self.pipelines[0]
        shape = " × ".join(map(str, base.geometry.shape))  # noqa: RUF001
        return [
            f"It is a cascade: a base model draws {shape} voxels, and super-resolution adds the "
            "detail. The step and the figures of denoising are those of its last stage.",
            *base.card_lines(),
        ]

    def load_parts(self, folder: Path, trust_remote_code: bool, options: dict[str, Any]) -> None:
        coarse = folder / _COARSE_FOLDER
        self.coarse = VolumePipeline.from_pretrained(coarse, trust_remote_code, **options)
