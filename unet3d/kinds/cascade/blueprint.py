"""The parts of a run that trains one super-resolution stage of a cascade."""

from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers.utils.logging
import numpy as np

from unet3d.config.build.diffusion import Blueprint
from unet3d.config.keys import comparable
from unet3d.config.stored import is_part_folder, whole_folder
from unet3d.kinds.cascade.condition import NOISE_LEVEL, STAGE
from unet3d.kinds.cascade.pipeline import CascadePipeline
from unet3d.models.network import Network
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import CODE, find_export
from unet3d.runtime.errors import InputError

_SPACING_TOLERANCE = 0.1  # Scans that are resized whole give each cohort a spacing of its own.


class StageBlueprint(Blueprint):
    patch_key = "cascade.patch"
    width_key = "cascade.widths"
    pipeline_class = CascadePipeline
    is_local = True
    patches_prefer = "body"

    @property
    def method(self) -> str:
        factors = " x ".join(map(str, self.config.cascade.factors[0]))
        return f"super-resolution by {factors}, on patches"

    def condition_settings(self) -> dict[str, Any]:
        stage = {"factors": self.config.cascade.factors[0], "noise_level": NOISE_LEVEL}
        return super().condition_settings() | {STAGE: stage}

    @cached_property
    def coarse(self) -> VolumePipeline:
        folder = Path(str(self.config.cascade.coarse)).expanduser().absolute()
        run = whole_folder(self.config, Path(self.config.run.dir or "").expanduser().absolute())
        # This run's own base was trained by the same command, so its code has been run already.
        is_own = is_part_folder(folder) and folder.parent == run
        if not is_own and any(find_export(folder).rglob(CODE)):
            raise InputError(
                f"cascade.coarse: {folder} needs code from outside unet3d, which training does not "
                "run unless you name it. Leave the key out, and train the base in this run."
            )
        diffusers.utils.logging.disable_progress_bar()
        return VolumePipeline.from_pretrained(folder, trust_remote_code=is_own)

    def pipeline(self, network: Network) -> VolumePipeline:
        pipeline = super().pipeline(network)
        assert isinstance(pipeline, CascadePipeline)
        if self.config.cascade.coarse:  # A stage that is only timed has none yet.
            _require_fit(self.coarse, pipeline, self.config.cascade.coarse)
            pipeline.coarse = self.coarse.to(network.device)
        return pipeline


def _facts(pipeline: VolumePipeline) -> dict[str, Any]:
    config = pipeline.config
    return {
        "data.modality": config["modality"],
        "data.window": config["window"],
        "data.crop": pipeline.preprocessing.crop,
        "data.intensity": comparable(config["intensity"]),
        "condition": config["condition"].get("_target_") or config["condition"]["name"],
        "labels": pipeline.denoiser.conditioner.vocabulary.labels,
        "classes": pipeline.denoiser.conditioner.vocabulary.classes,
    }


def _require_fit(coarse: VolumePipeline, stage: CascadePipeline, path: str) -> None:
    sides = zip(coarse.geometry.shape, stage.stage.factors, strict=True)
    theirs = _facts(coarse) | {"data.shape": [size * factor for size, factor in sides]}
    ours = _facts(stage) | {"data.shape": list(stage.geometry.shape)}
    spacing = np.divide(coarse.geometry.spacing, stage.stage.factors)
    if not np.allclose(spacing, stage.geometry.spacing, rtol=_SPACING_TOLERANCE):
        theirs["data.spacing"] = spacing.round(4).tolist()
        ours["data.spacing"] = np.round(stage.geometry.spacing, 4).tolist()
    for key, value in ours.items():
        if value != theirs[key]:
            raise InputError(
                f"cascade.coarse: a stage above {path} needs {key} to be {theirs[key]}, and here "
                f"it is {value}. Change it, or train a base of this run's own."
            )
