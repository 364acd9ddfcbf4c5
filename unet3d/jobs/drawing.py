"""Draw samples to be measured, with real cases' conditions. None of them is written."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unet3d.data.cohort.cases import Cohort
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.scans import Scan, grid_of
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import progress_bar
from unet3d.runtime.devices import autocast
from unet3d.runtime.limits import require_memory


def sampled_with(settings: SamplingSettings, precision: str) -> dict[str, Any]:
    keys = ("seed", "sampler", "steps", "guidance", "autoguidance")
    return {key: getattr(settings, key) for key in keys} | {"precision": precision}


def draw_samples(
    cohort: Cohort,
    pipeline: VolumePipeline,
    settings: SamplingSettings,
    cases: Sequence[CachedCase],
    count: int,
    precision: str,
) -> list[Scan]:
    """The samples take their conditions from `cases`, in turn.

    One that follows a held-out case's mask or image is given that patient's group. The screen then
    leaves the patient out, whom the sample resembles by design and the model cannot have learnt.
    """
    require_memory("--count", f"{count} samples", 4 * count * math.prod(pipeline.geometry.shape))
    samples, held_out = [], {case.name for case in cohort.validation}
    with progress_bar("Sampling", count, "volume") as bar:
        for index in range(count):
            case, patient = cases[index % len(cases)], None
            example = plain_batch(case, cohort.vocabulary)
            with autocast(pipeline.device, precision):
                placed = pipeline.prepare_like(example, settings, index)
                (sample,) = pipeline.generate(settings, [placed], [index])
            if pipeline.denoiser.conditioner.follows_images:
                sample = replace(sample, affine=grid_of(case))
                if case.name in held_out:
                    patient = cohort.patients.get(case.name, case.name)
            scan = Scan.of_sample(f"sample_{settings.seed}_{index:04d}", sample)
            samples.append(replace(scan, group=patient))
            bar.update()
    return samples
