"""The model card, in the Hugging Face form. It is given figures and settings, and never a case."""

from typing import Any

from huggingface_hub import ModelCardData

import unet3d
from unet3d.config.keys import as_keys, defaults, without_paths
from unet3d.data.cohort import read_split
from unet3d.evaluation.paired import CAUTION, PairedReport
from unet3d.evaluation.report import Report, show, show_settings
from unet3d.jobs.export.usage import Usage
from unet3d.jobs.finished import FinishedRun
from unet3d.pipeline import VolumePipeline
from unet3d.reports.pages import render_markdown
from unet3d.runtime.plugins import TARGET, is_own
from unet3d.structs import SOURCE

_RECIPE = ("seed", "model", "diffusion", "space", "condition", "loss", "train")
_RECIPE_DATA = ("data.augment", "data.intensity", "data.patch", "data.crop", "data.spacing")
_DECLARED = ("data.hu_slope", "data.hu_intercept")
_ALWAYS = ("space.name", "diffusion.target", "diffusion.schedule", "diffusion.sampler")
_ALWAYS_TRAINING = ("train.steps", "train.batch_size", "train.optimizer", "train.lr")


def _recipe(run: FinishedRun) -> dict[str, Any]:
    """The main choices, and whatever else differs from its default."""
    keys = without_paths(as_keys(run.config))
    return {
        key: value.rpartition(".")[2]
        if key.endswith(TARGET) and value and not is_own(value)
        else value
        for key, value in keys.items()
        if key in (*_ALWAYS, *_ALWAYS_TRAINING)
        or (key.startswith((*_RECIPE, *_RECIPE_DATA, *_DECLARED)) and value != defaults().get(key))
    }


def _figures(report: Report | PairedReport | None) -> dict[str, Any]:
    if report is None:
        return {"rows": [], "findings": [], "screen": None}
    if isinstance(report, PairedReport):
        return {"rows": report.rows(), "findings": report.headlines(), "screen": None}
    measured = (report.fidelity | report.diversity).values()
    rows = [[each.title, show(each.samples), show(each.baseline)] for each in measured]
    found = [report.classifier, report.evaluated.reconstruction]
    findings = [*map(str, filter(None, found)), show_settings(report.evaluated.settings)]
    copies = report.screen.beyond_chance(len(report.flagged), len(report.matches))
    return {
        "rows": rows and [["Metric", "Samples (95% interval)", "Real against real"], *rows],
        "findings": findings,
        "screen": report.screen_summary(),
        "copies": copies,
    }


def model_card(
    run: FinishedRun,
    pipeline: VolumePipeline,
    report: Report | PairedReport | None,
    licence: str | None,
    anatomy: str | None,
    fp16: bool,
) -> str:
    geometry, conditioner = pipeline.geometry, pipeline.denoiser.conditioner
    split, needs = read_split(run.folder / "split.json"), conditioner.needs
    tags = ["unet3d", "diffusion", "3d", "medical", geometry.modality.value]
    metadata = ModelCardData(license=licence, library_name="unet3d", tags=tags)
    return render_markdown(
        "card",
        metadata=metadata.to_yaml(),
        licence=licence,
        anatomy=anatomy,
        fp16=fp16,
        version=unet3d.__version__,
        geometry=geometry,
        config=pipeline.config,
        vocabulary=conditioner.vocabulary,
        channels=pipeline.preprocessing.channels,
        usage=Usage(run.config, needs),
        caution=CAUTION if SOURCE in needs else None,
        counts={side: len(cases) for side, cases in split.items()},
        recipe=_recipe(run),
        is_fine_tuned=bool(run.config.train.init_from),
        **_figures(report),
    )
