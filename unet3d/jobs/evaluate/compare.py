"""Judge several runs on the scans that all of them held out, with the same seed and counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from unet3d.config.keys import as_keys, comparable, without_paths
from unet3d.data.findings import show_shape
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.features import sample_features
from unet3d.evaluation.history import logged
from unet3d.evaluation.metrics.denoising import ErrorMeter
from unet3d.evaluation.metrics.descriptors import describe_all
from unet3d.evaluation.metrics.fidelity import MOST_SCANS
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.replicates import FEWEST, Groups, kid, sample_metrics
from unet3d.evaluation.privacy.memorisation import Screening
from unet3d.evaluation.privacy.shareable import showable
from unet3d.evaluation.ranking import COPIES
from unet3d.evaluation.report.comparison import CURVES, ComparedRun, comparison_report
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.scans import Scan
from unet3d.jobs.drawing import draw_samples, sampled_with
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.evaluate.reference import Reference, moved, shared_cases
from unet3d.jobs.screening import screen_of
from unet3d.jobs.trained_run import TrainedRun
from unet3d.model_kind import kind_of, kind_of_model, require_able
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.runtime.errors import InputError, bullet_list

_SCANS = ("modality", "crop", "hu_slope", "hu_intercept")
_GRID = ("shape", "spacing", "spacing_tolerance", "pooling", "window", "crop_margin")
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


def _grid(run: TrainedRun) -> dict[str, object]:
    own = {key: getattr(run.config.data, key) for key in _GRID}
    own["spacing_tolerance"] = run.settings.spacing_tolerance  # It counts only with a spacing.
    return {f"has data.{key}": value for key, value in own.items()}


def _facts(run: TrainedRun) -> dict[str, object]:
    """Return what must be the same in another run, if the two are to be compared."""
    pipeline = run.pipeline()
    facts = {f"has data.{key}": getattr(run.config.data, key) for key in _SCANS}
    facts["has a model that"] = _task(pipeline)
    return facts if kind_of_model(pipeline).contestant().works_across_grids else facts | _grid(run)


def _require_alike(runs: Sequence[TrainedRun]) -> None:
    """Everything that could be refused is looked at before any run is sampled."""
    for run in runs:
        require_able(kind_of(run.config), "compare", run.path)
    first, *others = map(_facts, runs)
    for run, own in zip(runs[1:], others, strict=True):
        if key := next((key for key in own if own[key] != first.get(key)), None):
            raise InputError(
                f"{runs[0].path} {key} {first.get(key)}, and {run.path} {key} {own[key]}. Their "
                "figures would measure different things. Evaluate each on its own."
            )


def _held_out_by_all(runs: Sequence[TrainedRun]) -> list[_Cases]:
    held = [run.cohort.examples(run.cohort.validation) for run in runs]
    if not (shared := shared_cases(held))[0]:
        counts = [f"{run.path} holds {len(own)} out" for run, own in zip(runs, held, strict=True)]
        raise InputError(
            f"No scan is held out by every run:\n{bullet_list(counts)}\nTrain them on the same "
            "data with the same data.split_seed, as a sweep with --multirun does."
        )
    return shared


def _patients(run: TrainedRun, cases: _Cases) -> list[str]:
    return [run.cohort.patients.get(case.name, case.name) for case in cases]


@dataclass(frozen=True)
class Contestant:
    """One run of a comparison. `cases` are its own cached copies of the held-out scans."""

    deciding: ClassVar[str] = "score"  # The figure that says which run is better.
    works_across_grids: ClassVar[bool] = True

    run: TrainedRun
    pipeline: VolumePipeline
    cases: _Cases
    patients: Sequence[str]  # Of each case, by the same names for every run.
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
        shown = samples
        if not real.is_runs_grid:
            shown = [moved(sample, pipeline.geometry, geometry) for sample in samples]
        groups, metrics = Groups([scan.patient for scan in real.scans], count), dict[str, Metric]()
        if min(len(set(groups.patients)), count) >= FEWEST:
            described = describe_all(shown, geometry, "synthetic")
            metrics |= sample_metrics(real.described, described, groups, geometry)
            if network := options.network:
                features = sample_features(network, shown, real.scans, geometry)
                metrics["kid"] = kid(real.features, features, groups, network.family)
        if real.is_runs_grid and self.is_one_network and pipeline.denoises_scans:
            title = f"Validation error ({geometry.modality.unit})"
            errors = Groups(self.patients).mean_of_scans(self._errors())
            metrics["val_error"] = Metric.of_replicates(title, errors)
        screen = screen_of(run, pipeline, self.settings, self.precision)
        copies = Screening.of(screen, samples)
        names = {match.name for match in copies.flagged}
        flagged = groups.mean_of_samples([100 * (scan.name in names) for scan in samples])
        metric = Metric.of_replicates("Flagged as copies (%)", flagged)
        if screen.calibration.unseen or copies.has_copies:
            metrics[COPIES] = replace(metric, beyond_baseline=copies.has_copies)
        return metrics, showable(shown, copies) if options.shareable else shown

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
        return ComparedRun(str(run.path), keys, settings, curves, *self.figures(), self.deciding)


def _judged(
    run: TrainedRun, cases: _Cases, patients: Sequence[str], reference: Reference
) -> ComparedRun:
    pipeline = run.pipeline()
    settings, precision = reference.options.prepare(run, pipeline)
    contestant = kind_of_model(pipeline).contestant()
    return contestant(run, pipeline, cases, patients, settings, precision, reference).result()


def _reference(runs: Sequence[TrainedRun], cases: _Cases, options: EvaluationOptions) -> Reference:
    if all(_grid(run) == _grid(runs[0]) for run in runs):
        return Reference.on_grid_of(runs[0], cases, options)
    return Reference.across_grids(runs, cases, options)


def compare(paths: Sequence[Path], options: EvaluationOptions) -> Report:
    _ = options.network  # A wrong --extractor is refused before anything is sampled.
    trusted = options.trust_remote_code
    runs = [
        TrainedRun(p, options.checkpoint, options.real, trust_remote_code=trusted) for p in paths
    ]
    _require_alike(runs)
    held_out, pipeline = _held_out_by_all(runs), runs[0].pipeline()
    cases, patients, notes = held_out[0], _patients(runs[0], held_out[0]), []
    is_paired = pipeline.denoiser.conditioner.translates_images
    if len(set(patients)) < FEWEST and not is_paired:
        cases = shared_cases([[*run.cohort.validation, *run.cohort.real_training] for run in runs])[
            0
        ]
        notes.append(
            f"The runs share under {FEWEST} held-out patients, so samples are judged against all "
            f"{len(cases)} scans that they share. That flatters a run which stays near its scans."
        )
    elif any(len(run.cohort.validation) > len(cases) < MOST_SCANS for run in runs):
        notes.append("The runs hold different scans out, so only those that all share are used.")
    reference, judged = _reference(runs, cases, options), []
    for number, (run, own) in enumerate(zip(runs, held_out, strict=True), start=1):
        say(f"Run {number} of {len(runs)}: {run.path}")
        judged.append(_judged(run, own, patients, reference))
    count, shown, geometry = options.count_for(pipeline), reference.scans, reference.geometry
    if is_paired:
        names = [scan.name for scan in judged[0].samples]
        count, shown = count * len(cases), [scan for scan in shown if scan.name in names]
    elif "distance" not in judged[0].metrics:
        notes.append(f"Figures of the samples need {FEWEST} patients and {FEWEST} samples.")
    if not reference.is_runs_grid:
        notes.append(
            "The runs' grids differ, so all samples are brought to the scans' own spacing, which "
            "charges a coarse run for being coarse. Only the part and the window that all runs "
            f"cover are used: {show_shape(geometry.shape)} voxels of "
            f"{' by '.join(f'{side:.2g}' for side in geometry.spacing)} mm. Each run's learning "
            "curves are on its own grid, and do not compare."
        )
    counts = {"held_out": len(held_out[0]), "samples": count}
    return comparison_report(judged, shown, geometry, counts, notes, options.shareable)
