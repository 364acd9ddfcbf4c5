"""Judge a model that draws whole scans: its samples, its denoising and its history."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.config.data import volume_cache
from unet3d.data.layouts.listing import Listing
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.history import History
from unet3d.evaluation.measurements import EvaluationSet
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.denoising import TRAINING, VALIDATION, Denoising, measure_denoising
from unet3d.evaluation.report.copies import shows_copying_model
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.scans import Scan, evenly
from unet3d.jobs.drawing import draw_samples, sampled_with
from unet3d.jobs.evaluate.contents import folder_contents
from unet3d.jobs.evaluate.folders import samples_in
from unet3d.jobs.evaluate.job import EvaluationOptions, report_on_samples
from unet3d.jobs.evaluate.reconstruction import reconstruction_of
from unet3d.jobs.evaluate.samples import (
    follow_inputs,
    list_samples,
    recorded_settings,
    require_made_by,
)
from unet3d.jobs.screening import note_copying, screen_of
from unet3d.jobs.trained_run import TrainedRun
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.devices import autocast
from unet3d.runtime.folders import checkpoint_steps
from unet3d.structs import Geometry

_DIAGNOSED = 16


def _denoising_of(run: TrainedRun, pipeline: VolumePipeline, precision: str) -> Denoising:
    cohort, batches = run.cohort, {}
    # A local network treats a part as it does the whole, so a part shows its errors at less cost.
    patch = None
    if pipeline.unet.tiles_itself:
        sides_of = zip(pipeline.unet.recorded_shape(), pipeline.geometry.shape, strict=True)
        patch = [min(3 * side, size) for side, size in sides_of]
    sides = {TRAINING: cohort.real_training, VALIDATION: cohort.examples(cohort.validation)}
    for side, cases in sides.items():
        chosen = evenly(len(cases), _DIAGNOSED)
        batches[side] = [plain_batch(cases[at], cohort.vocabulary, patch) for at in chosen]
    raw, device = run.raw_network(pipeline.unet), pipeline.device
    with autocast(device, precision):
        return measure_denoising(
            pipeline.denoiser, pipeline.scale, pipeline.unet, raw, batches, device
        )


def _samples_in_folder(run: TrainedRun, listing: Listing, geometry: Geometry) -> list[Scan]:
    cohort = run.cohort
    # An nnU-Net dataset has renumbered the labels.
    names = {value: name for name, value in cohort.vocabulary.labels.items()}
    crop_label = listing.labels.get(names.get(cohort.crop_label or 0, "")) or cohort.crop_label
    return samples_in(listing, replace(run.settings, crop_label=crop_label), geometry)


def _conditions(run: TrainedRun, pipeline: VolumePipeline) -> Sequence[CachedCase]:
    # A training scan's mask would lead the sample to that scan, and flatter every figure.
    held_out = run.cohort.examples(run.cohort.validation)
    follows = pipeline.denoiser.conditioner.follows_images
    return held_out if follows and held_out else run.cohort.real_training


def set_of_run(
    run: TrainedRun,
    pipeline: VolumePipeline,
    synthetic: Path | None,
    count: int,
    settings: SamplingSettings,
    precision: str,
) -> EvaluationSet:
    """Without a folder of samples, `count` are generated."""
    data, space = run.config.data, pipeline.denoiser.space
    weights = run.measured(pipeline.unet)  # This also opens the checkpoint, before it is pruned.
    follows, labels, files = pipeline.denoiser.conditioner.follows_images, None, None
    if synthetic:
        listing = list_samples(synthetic, run.settings, volume_cache(data))
        require_made_by(run, pipeline.unet, weights["model"], listing.cases)
        real = run.real_scans()
        samples, labels = _samples_in_folder(run, listing, real.geometry), listing.labels
        sampled, files = recorded_settings(listing.cases), folder_contents(synthetic, listing.cases)
        follows = follows or follow_inputs(listing.cases)
    else:
        real, cases = run.real_scans(), _conditions(run, pipeline)
        samples = draw_samples(run.cohort, pipeline, settings, cases, count, precision)
        sampled = sampled_with(settings, precision)
    return EvaluationSet(
        source=str(synthetic or run.path),
        real=real,
        synthetic=samples,
        screen=screen_of(run, pipeline, settings, precision),
        files=files,
        denoising=_denoising_of(run, pipeline, precision) if pipeline.denoises_scans else None,
        synthetic_labels=labels,
        reconstruction=None if space.autoencoder is None else reconstruction_of(run, space),
        follows_inputs=follows,
        settings=weights | {"samples": sampled},
        history=History.read(run.folder),
        earlier_steps=[
            step for step in checkpoint_steps(run.folder) if step < (weights["step"] or 0)
        ],
    )


def report_on(run: TrainedRun, pipeline: VolumePipeline, options: EvaluationOptions) -> Report:
    settings, precision = options.prepare(run, pipeline)
    count = options.count_for(pipeline)
    if not options.synthetic and count >= FEWEST_PATIENTS:
        _ = options.standard_network  # A hub that does not answer shows before the sampling.
    evaluated = set_of_run(run, pipeline, options.synthetic, count, settings, precision)
    report = report_on_samples(evaluated, options)
    is_own = not options.synthetic and pipeline.denoiser.conditioner.generates_whole_scans
    if is_own and shows_copying_model(report):
        note_copying(run, pipeline)
    return report
