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
from unet3d.jobs.drawing import draw_samples, sampled_with
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.screening import screen_of
from unet3d.jobs.trained_run import TrainedRun
from unet3d.model_kind import kind_of, kind_of_model, require_able
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.structs import Geometry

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
        require_able(kind_of(run.config), "compare", run.path)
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
class Reference:
    """The real scans that every run is measured against."""

    scans: Sequence[Scan]
    geometry: Geometry
    options: EvaluationOptions

    @cached_property
    def described(self) -> Descriptors:
        return describe_all(self.scans, self.geometry, "real")

    @cached_property
    def features(self) -> Descriptors:
        assert self.options.network
        return describe_all(self.scans, self.geometry, "real", self.options.network.describe)


@dataclass(frozen=True)
class Contestant:
    """One run of a comparison. `cases` are its own cached copies of the reference's scans."""

    run: TrainedRun
    pipeline: VolumePipeline
    cases: _Cases
    settings: SamplingSettings
    precision: str
    reference: Reference

    @property
    def is_one_network(self) -> bool:
        """The losses of the last of several networks say nothing of the others."""
        return len(self.pipeline.pipelines) == 1

    def _errors(self) -> list[float]:
        pipeline, errors = self.pipeline, list[float]()
        meter = ErrorMeter(pipeline.denoiser, pipeline.scale)
        with progress_bar("Denoising", len(self.cases), "scan") as bar:
            for case in self.cases:
                batch = plain_batch(case, self.run.cohort.vocabulary).to(pipeline.device)
                if not meter.ratios:
                    meter.calibrate(batch)
                with autocast(pipeline.device, self.precision):
                    errors.append(meter(pipeline.unet, batch))
                bar.update()
        return errors

    def figures(self) -> tuple[dict[str, Metric], Sequence[Scan]]:
        """Return them with the samples that the report may show."""
        run, pipeline, real = self.run, self.pipeline, self.reference
        options, geometry, count = real.options, real.geometry, real.options.count_for(pipeline)
        samples = draw_samples(
            run.cohort, pipeline, self.settings, self.cases, count, self.precision
        )
        groups = Groups([scan.patient for scan in real.scans], count)
        metrics = {}
        if self.is_one_network and pipeline.denoises_scans:
            title = f"Validation error ({geometry.modality.unit})"
            errors = Groups(groups.patients).mean_of_scans(self._errors())
            metrics["val_error"] = Metric.of_replicates(title, errors)
        if min(len(set(groups.patients)), count) >= FEWEST:
            described = describe_all(samples, geometry, "synthetic")
            metrics |= sample_metrics(real.described, described, groups, geometry)
            if network := options.network:
                features = describe_all(samples, geometry, "synthetic", network.describe)
                metrics["kid"] = kid(real.features, features, groups, network.family)
        screen = screen_of(run, pipeline, self.settings, self.precision)
        copies = Screening.of(screen, samples)
        if screen.calibration.unseen:
            names = {match.name for match in copies.flagged}
            flagged = groups.mean_of_samples([100 * (scan.name in names) for scan in samples])
            metrics["copies"] = Metric.of_replicates("Flagged as copies (%)", flagged)
        return metrics, showable(samples, copies) if options.shareable else samples

    def result(self) -> ComparedRun:
        run, sampled = self.run, sampled_with(self.settings, self.precision)
        settings = run.measured(self.pipeline.unet) | {"samples": sampled}
        keys = comparable(as_keys(run.recipe))
        del keys["run.dir"]
        if self.reference.options.shareable:
            keys = without_paths(keys)
        curves = {}
        for name in CURVES:
            lines = logged(run.folder, name) if self.is_one_network else []
            curves[name] = [(at["step"], at[name]) for at in lines if math.isfinite(at[name])]
        return ComparedRun(str(run.path), keys, settings, curves, *self.figures())


def _judged(run: TrainedRun, cases: _Cases, reference: Reference) -> ComparedRun:
    pipeline = run.pipeline()
    settings, precision = reference.options.prepare(run, pipeline)
    contestant = kind_of_model(pipeline).contestant()
    return contestant(run, pipeline, cases, settings, precision, reference).result()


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
    reference, judged = Reference(real, first.real_scans().geometry, options), []
    for number, (run, own) in enumerate(zip(runs, cases, strict=True), start=1):
        say(f"Run {number} of {len(runs)}: {run.path}")
        judged.append(_judged(run, own, reference))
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
