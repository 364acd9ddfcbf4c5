"""Evaluate one run, one exported model or one folder of samples."""

from dataclasses import dataclass
from pathlib import Path

from unet3d.evaluation.measure import measure
from unet3d.evaluation.metrics.features import Extractor, PretrainedFeatures, RandomFeatures
from unet3d.evaluation.report.autoencoder import autoencoder_report
from unet3d.evaluation.report.lesions import lesion_report
from unet3d.evaluation.report.pairs import paired_report
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.report.samples import sample_report
from unet3d.jobs.evaluate.bare import BareExport
from unet3d.jobs.evaluate.folders import set_of_folders
from unet3d.jobs.evaluate.lesions import drawn_lesions, real_lesions, written_lesions
from unet3d.jobs.evaluate.pairs import evaluate_pairs, samples_for_each_pair, source_window
from unet3d.jobs.evaluate.sets import reconstruction_of, sampled_with, set_of_run
from unet3d.jobs.finished import FinishedRun, run_folder_of
from unet3d.jobs.options import ModelOptions
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.lesions import LesionPipeline
from unet3d.runtime.errors import InputError
from unet3d.structs import Window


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
        return self.count or (4 if pipeline.denoiser.conditioner.translates_images else 32)

    def open(self, path: Path) -> FinishedRun:
        given = (path, self.checkpoint, self.real)
        if run_folder_of(path) is None:
            return BareExport(
                *given, trust_remote_code=self.trust_remote_code, held_out=self.held_out
            )
        if self.held_out:
            raise InputError("A run has its own held-out scans. Drop --held-out.")
        return FinishedRun(*given, trust_remote_code=self.trust_remote_code)


def report_on(run: FinishedRun, pipeline: VolumePipeline, options: EvaluationOptions) -> Report:
    device, precision = options.checked_hardware(pipeline.unet)
    pipeline = pipeline.to(device)
    settings = pipeline.sampling_settings(options.seed, options.steps)
    count, extractor = options.count_for(pipeline), options.features()
    if isinstance(pipeline, LesionPipeline):
        measured = run.measured(pipeline.unet)
        if options.synthetic:
            inserted = written_lesions(run, pipeline, options.synthetic)
        else:
            inserted = drawn_lesions(run, pipeline, settings, count, precision)
            measured["samples"] = sampled_with(settings, precision)
        real, geometry = real_lesions(run, pipeline), pipeline.geometry
        return lesion_report(real, inserted, geometry, str(run.path), measured, options.shareable)
    if not pipeline.denoiser.conditioner.translates_images:
        evaluated = set_of_run(run, pipeline, options.synthetic, count, settings, precision)
        return sample_report(measure(evaluated, extractor), options.shareable)
    if options.synthetic:
        raise InputError("This model is judged on its held-out pairs. Drop --synthetic.")
    count = samples_for_each_pair(pipeline, count)
    sampled = {key: getattr(settings, key) for key in ("seed", "sampler", "steps", "guidance")}
    measured = run.measured(pipeline.unet) | {"samples": sampled | {"count": count}}
    errors = evaluate_pairs(run, pipeline, settings, count, precision)
    return paired_report(
        errors, str(run.path), measured, source_window(pipeline), options.shareable
    )


def evaluate_one(path: Path | None, options: EvaluationOptions) -> Report:
    """Without the `path` of a run or a model, the folders in `options` are evaluated."""
    if path is None:
        assert options.real
        assert options.synthetic
        folders, extractor = (options.real, options.held_out, options.synthetic), options.features()
        evaluated = set_of_folders(*folders, options.window, options.modality or "ct")
        return sample_report(measure(evaluated, extractor), options.shareable)
    run = options.open(path)
    if not run.is_autoencoder:
        return report_on(run, run.pipeline(), options)
    space = run.autoencoder(options.checked_hardware()[0])
    measured, found = run.measured(space.autoencoder), reconstruction_of(run, space)
    return autoencoder_report(found, str(run.path), measured, options.shareable)
