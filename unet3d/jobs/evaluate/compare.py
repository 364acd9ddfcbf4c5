"""Judge several runs on the scans that all of them held out, with the same seed and counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unet3d.config.keys import as_keys, comparable, without_paths
from unet3d.data.cohort.stored import scan_digest
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.history import logged
from unet3d.evaluation.metrics.denoising import ErrorMeter
from unet3d.evaluation.metrics.descriptors import Descriptors, describe_all
from unet3d.evaluation.metrics.fidelity import MOST_SCANS
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.replicates import FEWEST, Groups, kid, sample_metrics
from unet3d.evaluation.privacy.memorisation import Screening
from unet3d.evaluation.privacy.shareable import showable
from unet3d.evaluation.report.comparison import CURVES, ComparedRun, comparison_report
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.scans import Scan, evenly
from unet3d.jobs.drawing import draw_samples
from unet3d.kinds.translation.evaluation import evaluate_pairs, samples_for_each_pair
from unet3d.kinds.single.evaluation import sampled_with
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.trained_run import TrainedRun
from unet3d.jobs.screening import screen_of
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.errors import InputError, bullet_list

_GRID = (
    "modality",
    "shape",
    "spacing",
    "window",
    "crop",
    "crop_margin",
    "hu_slope",
    "hu_intercept",
)
_Cases = list[CachedCase]


def _task(pipeline: VolumePipeline) -> str:
    """Say what a model does. Errors on different tasks say nothing about each other."""
    conditioner = pipeline.denoiser.conditioner
    degradation = conditioner.source_degradation
    if degradation is None:
        return "translates images" if conditioner.translates_images else "generates scans"
    if degradation.thickness:
        return f"restores thickness {degradation.thickness:g}"
    return f"restores noise {degradation.noise:g}"


def _require_alike(runs: Sequence[TrainedRun]) -> None:
    """Everything that could be refused is looked at before any run is sampled."""
    for run in runs:
        if run.config.trains_autoencoder:
            raise InputError(f"{run.path} is an autoencoder. Evaluate it on its own.")
        if run.config.inserts_lesions:
            raise InputError(f"{run.path} inserts lesions. Evaluate it on its own.")
    facts = [
        {f"has data.{key}": getattr(run.config.data, key) for key in _GRID}
        | {"has data.spacing_tolerance": run.settings.spacing_tolerance}
        | {"has a model that": _task(run.pipeline())}
        for run in runs
    ]
    for run, own in zip(runs, facts, strict=True):
        if keys := [key for key in own if own[key] != facts[0][key]]:
            raise InputError(
                f"{runs[0].path} {keys[0]} {facts[0][keys[0]]}, and {run.path} {keys[0]} "
                f"{own[keys[0]]}. Their figures would measure different things. Evaluate each on "
                "its own."
            )


def _held_out_by_all(runs: Sequence[TrainedRun]) -> list[_Cases]:
    """Return each run's cached copies of the same scans, which are matched by their content."""
    held = [
        {scan_digest(case.digest): case for case in run.cohort.examples(run.cohort.validation)}
        for run in runs
    ]
    shared = [digest for digest in held[0] if all(digest in own for own in held)]
    if not shared:
        counts = [f"{run.path} holds {len(own)} out" for run, own in zip(runs, held, strict=True)]
        raise InputError(
            f"No scan is held out by every run:\n{bullet_list(counts)}\nTrain them on the same "
            "data with the same data.split_seed, as a sweep with --multirun does."
        )
    return [[own[shared[at]] for at in evenly(len(shared), MOST_SCANS)] for own in held]


@dataclass(frozen=True)
class _Judge:
    """Holds what is the same for every run."""

    options: EvaluationOptions
    real: Sequence[Scan]
    first: TrainedRun

    @cached_property
    def features(self) -> Descriptors:
        assert self.options.network
        geometry = self.first.real_scans().geometry
        return describe_all(self.real, geometry, "real", self.options.network.describe)

    @cached_property
    def described(self) -> Descriptors:
        geometry = self.first.real_scans().geometry
        return describe_all(self.real, geometry, "real")

    def _errors(self, run: TrainedRun, pipeline: VolumePipeline, cases: _Cases) -> list[float]:
        meter, errors = ErrorMeter(pipeline.denoiser, pipeline.scale), list[float]()
        with progress_bar("Denoising", len(cases), "scan") as bar:
            for case in cases:
                batch = plain_batch(case, run.cohort.vocabulary).to(pipeline.device)
                if not meter.ratios:
                    meter.calibrate(batch)
                with autocast(pipeline.device, self.options.hardware()[1]):
                    errors.append(meter(pipeline.unet, batch))
                bar.update()
        return errors

    def _of_samples(
        self, run: TrainedRun, pipeline: VolumePipeline, cases: _Cases
    ) -> tuple[dict[str, Metric], Sequence[Scan]]:
        options, geometry = self.options, self.first.real_scans().geometry
        settings = pipeline.sampling_settings(options.seed, options.steps)
        count = options.count_for(pipeline)
        samples = draw_samples(run.cohort, pipeline, settings, cases, count, options.hardware()[1])
        groups = Groups([scan.patient for scan in self.real], count)
        metrics = {}
        if not run.config.cascade.factors:  # A stage's error says nothing of its base model.
            title = f"Validation error ({geometry.modality.unit})"
            errors = Groups(groups.patients).mean_of_scans(self._errors(run, pipeline, cases))
            metrics["val_error"] = Metric.of_replicates(title, errors)
        if min(len(set(groups.patients)), count) >= FEWEST:
            described = describe_all(samples, geometry, "synthetic")
            metrics |= sample_metrics(self.described, described, groups, geometry)
            if network := options.network:
                features = describe_all(samples, geometry, "synthetic", network.describe)
                metrics["kid"] = kid(self.features, features, groups, network.family)
        screen = screen_of(run, pipeline, settings, options.hardware()[1])
        copies = Screening.of(screen, samples)
        if screen.calibration.unseen:
            names = {match.name for match in copies.flagged}
            flagged = groups.mean_of_samples([100 * (scan.name in names) for scan in samples])
            metrics["copies"] = Metric.of_replicates("Flagged as copies (%)", flagged)
        if not options.shareable:
            return metrics, samples
        return metrics, showable(samples, copies)

    def _of_pairs(
        self, run: TrainedRun, pipeline: VolumePipeline, cases: _Cases
    ) -> tuple[dict[str, Metric], Sequence[Scan]]:
        options, metrics = self.options, {}
        settings = pipeline.sampling_settings(options.seed, options.steps)
        count = options.count_for(pipeline)
        drawn = samples_for_each_pair(pipeline, count)
        found = evaluate_pairs(run, pipeline, settings, drawn, options.hardware()[1], cases)
        *methods, _baseline = found.errors  # A regressor's one result is its mean too.
        variants = [("", "", methods[0])]
        if count > 1:
            variants.append(("_of_mean", f", mean of {count}", methods[-1]))
        for key_ending, title_ending, method in variants:
            plain = found.metrics(method)
            for key in ("mae", "psnr", "ssim"):
                values = Groups(found.patients).mean_of_scans(
                    [e[key] for e in found.errors[method]]
                )
                title, best = plain[key].title + title_ending, plain[key].best
                metrics[key + key_ending] = Metric.of_replicates(title, values, best)
        return metrics, [Scan.held(pair.name, results[methods[0]]) for pair, results in found.shown]

    def __call__(self, run: TrainedRun, cases: _Cases) -> ComparedRun:
        options, pipeline = self.options, run.pipeline()
        device, precision = options.checked_hardware(pipeline.unet)
        pipeline = pipeline.to(device)
        sampled = sampled_with(pipeline.sampling_settings(options.seed, options.steps), precision)
        settings = run.measured(pipeline.unet) | {"samples": sampled}
        keys = comparable(as_keys(run.recipe))
        del keys["run.dir"]
        if options.shareable:
            keys = without_paths(keys)
        curves = {}
        for name in CURVES:
            lines = [] if run.config.cascade.factors else logged(run.folder, name)
            curves[name] = [(at["step"], at[name]) for at in lines if math.isfinite(at[name])]
        is_paired = pipeline.denoiser.conditioner.translates_images
        metrics, samples = (self._of_pairs if is_paired else self._of_samples)(run, pipeline, cases)
        return ComparedRun(str(run.path), keys, settings, curves, metrics, samples)


def compare(paths: Sequence[Path], options: EvaluationOptions) -> Report:
    trusted = options.trust_remote_code
    runs = [
        TrainedRun(p, options.checkpoint, options.real, trust_remote_code=trusted) for p in paths
    ]
    _require_alike(runs)
    cases, first, pipeline = _held_out_by_all(runs), runs[0], runs[0].pipeline()
    real = [
        Scan.cached(c, first.settings.scale, first.cohort.patients.get(c.name)) for c in cases[0]
    ]
    judge, judged = _Judge(options, real, first), []
    for number, (run, own) in enumerate(zip(runs, cases, strict=True), start=1):
        say(f"Run {number} of {len(runs)}: {run.path}")
        judged.append(judge(run, own))
    notes, count = [], options.count_for(pipeline)
    if pipeline.denoiser.conditioner.translates_images:
        names = [scan.name for scan in judged[0].samples]
        count, shown = count * len(real), [scan for scan in real if scan.name in names]
    else:
        shown = real
        if "distance" not in judged[0].metrics:
            notes.append(f"Figures of the samples need {FEWEST} patients and {FEWEST} samples.")
    if any(len(run.cohort.validation) > len(real) < MOST_SCANS for run in runs):
        notes.append("The runs hold different scans out, so only those that all share are used.")
    counts = {"held_out": len(real), "samples": count}
    return comparison_report(judged, shown, pipeline.geometry, counts, notes, options.shareable)
