"""Evaluate one run, one exported model or one folder of samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unet3d.evaluation import measure, page, paired_page, shareable
from unet3d.evaluation.features import Extractor, PretrainedFeatures, RandomFeatures
from unet3d.evaluation.paired import PairedReport
from unet3d.evaluation.report import FORMAT_VERSION, Report
from unet3d.jobs.evaluate.bare import BareExport
from unet3d.jobs.evaluate.folders import set_of_folders
from unet3d.jobs.evaluate.pairs import evaluate_pairs, source_window
from unet3d.jobs.evaluate.sets import reconstruction_of, set_of_run
from unet3d.jobs.finished import FinishedRun, run_folder_of
from unet3d.jobs.options import ModelOptions
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.errors import InputError
from unet3d.structs import SOURCE, Window


@dataclass(frozen=True)
class EvaluationOptions(ModelOptions):
    """Named as the flags of `unet3d evaluate` are."""

    count: int | None = None
    real: Path | None = None
    synthetic: Path | None = None
    held_out: Path | None = None
    window: Window | None = None
    modality: str | None = None
    extractor: str | None = None
    shareable: bool = False

    def features(self) -> Extractor:
        return PretrainedFeatures(self.extractor) if self.extractor else RandomFeatures()

    def count_for(self, pipeline: VolumePipeline) -> int:
        return self.count or (4 if is_paired(pipeline) else 32)

    def open(self, path: Path) -> FinishedRun:
        given = (path, self.checkpoint, self.real)
        if run_folder_of(path) is None:
            return BareExport(
                *given, trust_remote_code=self.trust_remote_code, held_out=self.held_out
            )
        if self.held_out:
            raise InputError("A run has its own held-out scans. Drop --held-out.")
        return FinishedRun(*given, trust_remote_code=self.trust_remote_code)


@dataclass(frozen=True)
class Evaluated:
    words: str
    record: dict[str, Any]
    page: str


def is_paired(pipeline: VolumePipeline) -> bool:
    return SOURCE in pipeline.denoiser.conditioner.needs


def report_on(
    run: FinishedRun, pipeline: VolumePipeline, options: EvaluationOptions
) -> Report | PairedReport:
    device, precision = options.checked_hardware(pipeline.unet)
    pipeline, seed, steps = pipeline.to(device), options.seed, options.steps
    count, extractor = options.count_for(pipeline), options.features()
    if not is_paired(pipeline):
        evaluated = set_of_run(run, pipeline, options.synthetic, count, seed, steps, precision)
        return measure.evaluate(evaluated, extractor)
    if options.synthetic:
        raise InputError("This model is judged on its held-out pairs. Drop --synthetic.")
    return evaluate_pairs(run, pipeline, pipeline.generation(seed, steps), count, precision)


def _autoencoder(run: FinishedRun, options: EvaluationOptions) -> Evaluated:
    space = run.autoencoder(options.checked_hardware()[0])
    settings, found = run.measured(space.autoencoder), reconstruction_of(run, space)
    record = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "autoencoder": found.as_json(),
    }
    html = page.render_autoencoder(found, str(run.path), settings, options.shareable)
    return Evaluated(str(found), record, html)


def evaluate_one(path: Path | None, options: EvaluationOptions) -> Evaluated:
    report: Report | PairedReport
    if path is None:
        assert options.real
        assert options.synthetic
        folders, extractor = (options.real, options.held_out, options.synthetic), options.features()
        evaluated = set_of_folders(*folders, options.window, options.modality or "ct")
        report = measure.evaluate(evaluated, extractor)
    elif (run := options.open(path)).is_autoencoder:
        return _autoencoder(run, options)
    else:
        report = report_on(run, pipeline := run.pipeline(), options)
    if isinstance(report, PairedReport):
        html = paired_page.render(report, source_window(pipeline), options.shareable)
    else:
        html = page.render(report, options.shareable)
    record = report.as_json()
    return Evaluated(str(report), shareable.scrubbed(record) if options.shareable else record, html)
