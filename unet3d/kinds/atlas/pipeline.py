"""Draw a new patient's shape from the atlas, and have the network paint them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unet3d.data.geometry.resample import resample_labels
from unet3d.data.preparation.preprocess import frame, place_scan
from unet3d.data.sample import File, Sample
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.conditions.base import Conditioner, Normalise
from unet3d.diffusion.sampling import Edit
from unet3d.kinds.atlas.atlas import Atlas, Patient
from unet3d.kinds.atlas.condition import GUIDE, LABELS, STYLE, AtlasGuide
from unet3d.kinds.atlas.fitting import ATLAS
from unet3d.kinds.atlas.noise import anatomical_noise
from unet3d.kinds.atlas.registration import Targets, registered
from unet3d.kinds.atlas.steering import fitted_to_mask, steered, wanted_values
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.errors import InputError
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import MASK, REGION, SCAN, SOURCE, Shape, Tensors, Vocabulary, Volume, Window

_WANTED = "wanted values"
_DRAWS = 20
_STYLE_LIMIT = 2.5
_NO_PRIOR = (
    "An atlas's network paints new patients, and is no model of a given scan. For that, train "
    "one with `unet3d audit --no-atlas --no-cascade`."
)


class AtlasPipeline(VolumePipeline):
    atlas: Atlas
    # Samples share a template with the training scans, which lowers their ratios by up to this.
    screen_margin = 0.92

    @classmethod
    def make_conditioner(
        cls,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        window: Window = Conditioner.window,
        normalise: Normalise | None = None,
    ) -> Conditioner:
        return make_conditioner(settings, vocabulary, window, AtlasGuide)

    @property
    def denoises_scans(self) -> bool:
        return False

    def require_prior(self) -> None:
        raise InputError(_NO_PRIOR)

    def needs(self, prompt: Prompt) -> Sequence[str]:
        if {SCAN, REGION} & set(prompt.inputs):
            raise InputError(f"It cannot inpaint, vary or extend a scan. {_NO_PRIOR}")
        return [MASK] if MASK in prompt.inputs and self.denoiser.conditioner.gives_labels else []

    def steering(self, prompt: Prompt) -> tuple[Prompt, Tensors]:
        others = (MASK, SCAN, REGION, SOURCE, "class")
        asked = {name: value for name, value in prompt.inputs.items() if name not in others}
        rest = {name: value for name, value in prompt.inputs.items() if name in others}
        if MASK in rest and asked.keys() - self.atlas.numbers:
            raise InputError("A mask settles its structures' volumes. Give --masks or --input.")
        wanted = {_WANTED: wanted_values(self.atlas, asked)[None]} if asked else {}
        return replace(prompt, inputs=rest), wanted

    def _whole_patient(self, atlas: Atlas, generator: torch.Generator) -> Patient:
        """Draw again while a structure that most training scans show has left the view."""
        for _ in range(_DRAWS):
            patient = atlas.draw(generator)
            if (atlas.volumes(atlas.points(patient)) >= atlas.least_volumes).all():
                break
        return patient

    def _with_guide(self, placed: PlacedInputs, generator: torch.Generator) -> PlacedInputs:
        """This runs on the CPU, so that a seed gives the same patient on any device."""
        atlas, given = self.atlas, placed.tensors
        with torch.autocast("cpu", enabled=False):  # Positions need all their digits.
            patient = self._whole_patient(atlas, generator)
            if _WANTED in given:
                patient = steered(atlas, patient, given[_WANTED][0].cpu())
            if MASK in given:
                patient = fitted_to_mask(atlas, patient, given[MASK][0].cpu())
            points, (_, _, appearance, style, _) = atlas.points(patient), atlas.values(patient)
            tensors = {GUIDE: atlas.guide(points, appearance), LABELS: atlas.labels(points)}
        tensors |= dict(zip(STYLE, style.clamp(-_STYLE_LIMIT, _STYLE_LIMIT)[:, None], strict=True))
        return replace(placed, tensors=tensors | ({LABELS: given[MASK]} if MASK in given else {}))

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
        sources = generators or [torch_generator(settings.seed, "patient", at) for at in indices]
        placed = [self._with_guide(*pair) for pair in zip(placed, sources, strict=True)]
        return super().generate(settings, placed, indices, model, on_step, generators, noise, edit)

    def starting_noise(
        self, shape: Shape, inputs: Tensors, generators: Sequence[torch.Generator]
    ) -> Tensor:
        return anatomical_noise(inputs[GUIDE][:, 2:], self.atlas.template.shape[1:], generators)

    def transferred_labels(self, scan: Volume) -> np.ndarray | None:
        settings, atlas = self.preprocessing, self.atlas
        if len(atlas.structures) == 1 or settings.crop_structures:
            return None
        affine, _ = frame("The scan", scan, None, settings)
        voxels = torch.from_numpy(place_scan(scan, affine, settings).voxels).float()[None]
        targets = Targets(voxels, torch.ones(1, 1, voxels.shape[2], 1, 1))
        warps = registered(targets, atlas.domain, atlas.template[None], no_progress)
        values = np.array(list(self.denoiser.conditioner.vocabulary.labels.values()), np.uint16)
        labels = values[atlas.labels(atlas.domain.points(warps))[0].numpy()]
        return resample_labels(Volume(labels, affine), scan.affine, scan.shape).voxels[0]

    def card_lines(self) -> list[str]:
        atlas = self.atlas
        ranges = [f"{name} {low:.4g} to {high:.4g}" for name, (low, high) in atlas.ranges.items()]
        return [
            f"It draws each shape from an atlas: a template of its cohort, with "
            f"{len(atlas.shapes)} modes of shape and {len(atlas.appearances)} of appearance. It "
            "holds no patient's own deformation. These can be steered, with volumes in ml: "
            f"{', '.join(ranges)}."
        ]

    def save_pretrained(self, save_directory: File, *positional: Any, **options: Any) -> None:
        super().save_pretrained(save_directory, *positional, **options)
        self.atlas.save(Path(save_directory, ATLAS))

    def load_parts(self, folder: Path, trust_remote_code: bool, options: dict[str, Any]) -> None:
        self.atlas = Atlas.load(folder / ATLAS)
