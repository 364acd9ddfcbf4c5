"""The model card, in the Hugging Face form. It is given figures and settings, and never a case."""

from typing import Any

from huggingface_hub import ModelCardData

import unet3d
from unet3d.config.keys import as_keys, defaults, without_paths
from unet3d.data.cohort.stored import read_split
from unet3d.evaluation.report.copies import MEMORISATION, screen_finding
from unet3d.evaluation.report.report import INVENTED_DETAIL, Report
from unet3d.evaluation.report.samples import VERDICTS
from unet3d.jobs.export.licences import licence_fields
from unet3d.jobs.export.usage import Usage
from unet3d.jobs.trained_run import TrainedRun
from unet3d.pipeline import VolumePipeline
from unet3d.reports.pages import render_markdown
from unet3d.runtime.plugins import TARGET, is_own

_NOT_RECIPE = ("format_version", "data", "autoencoder", "hardware", "watchdog")
_RECIPE_DATA = ("data.augment", "data.intensity", "data.patch", "data.crop", "data.spacing")
_DECLARED = ("data.hu_slope", "data.hu_intercept")
_ALWAYS = ("space.name", "diffusion.target", "diffusion.schedule", "diffusion.sampler")
_ALWAYS_TRAINING = ("train.steps", "train.batch_size", "train.optimizer", "train.lr")


def _recipe(run: TrainedRun) -> dict[str, Any]:
    """The main choices, and whatever else differs from its default."""
    keys = without_paths(as_keys(run.recipe))
    keys = {
        key: value
        for key, value in keys.items()
        if key.startswith((*_RECIPE_DATA, *_DECLARED)) or not key.startswith(_NOT_RECIPE)
    }
    return {
        key: value.rpartition(".")[2]
        if key.endswith(TARGET) and value and not is_own(value)
        else value
        for key, value in keys.items()
        if key in (*_ALWAYS, *_ALWAYS_TRAINING) or value != defaults().get(key)
    }


def _figures(report: Report | None) -> dict[str, Any]:
    if report is None:
        return {"tables": [], "findings": [], "screen": None}
    # Verdicts advise the model's owner, and the screen has a heading of its own.
    sections = [each for each in report.sections if each.heading not in (VERDICTS, MEMORISATION)]
    return {
        "tables": report.summary_tables,
        "findings": [line for section in sections for line in section.findings],
        "screen": screen_finding(report),
    }


def _counts(run: TrainedRun, has_scans: bool) -> dict[str, int]:
    """The scans' own headers say which are samples. Without the scans, the run's split does."""
    split = read_split(run.folder)
    samples = run.survey.listing.generated if has_scans else set(split.samples)
    counts = {side: len(cases.keys() - samples) for side, cases in split.sides.items()}
    return counts | {"samples": len(split.training.keys() & samples)}


def model_card(
    run: TrainedRun,
    pipeline: VolumePipeline,
    report: Report | None,
    licence: str | None,
    anatomy: str | None,
    fp16: bool,
) -> str:
    geometry, conditioner = pipeline.geometry, pipeline.denoiser.conditioner
    tags = ["unet3d", "diffusion", "3d", "medical", geometry.modality.value]
    metadata = ModelCardData(library_name="unet3d", tags=tags, **licence_fields(licence))
    return render_markdown(
        "card",
        metadata=metadata.to_yaml(),
        licence=licence,
        anatomy=anatomy,
        fp16=fp16,
        copies=pipeline.copies,
        version=unet3d.__version__,
        geometry=geometry,
        config=pipeline.config,
        vocabulary=conditioner.vocabulary,
        channels=pipeline.preprocessing.channels,
        usage=Usage(run.recipe, conditioner.needs),
        lines=pipeline.card_lines(),
        has_foreign_base=len(pipeline.pipelines) > 1 and not run.has_first_part,
        caution=INVENTED_DETAIL if conditioner.translates_images else None,
        counts=_counts(run, has_scans=report is not None),
        cohort_of="scans" if run.config.data.root else "phantoms",
        recipe=_recipe(run),
        is_fine_tuned=bool(run.recipe.train.init_from),
        **_figures(report),
    )
