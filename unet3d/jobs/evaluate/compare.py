"""Judge several runs on the scans that all of them held out, with the same seed and counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unet3d.config.keys import as_keys, comparable, without_paths
from unet3d.data.cache import CachedCase
from unet3d.data.cohort import scan_digest
from unet3d.data.stream import plain_batch
from unet3d.evaluation import comparison_page
from unet3d.evaluation.comparison import FEWEST, Comparison, Figure, Groups, Judged, sample_figures
from unet3d.evaluation.descriptors import Descriptors
from unet3d.evaluation.error import ErrorMeter
from unet3d.evaluation.features import Extractor
from unet3d.evaluation.logs import logged
from unet3d.evaluation.measure import describe_all, screen_all
from unet3d.evaluation.memorisation import MemorisationCheck
from unet3d.evaluation.metrics import MOST_SCANS
from unet3d.evaluation.scans import Scan, evenly
from unet3d.evaluation.shareable import showable
from unet3d.jobs.evaluate.pairs import evaluate_pairs
from unet3d.jobs.evaluate.sets import draw_samples, sampled_with
from unet3d.jobs.evaluate.single import Evaluated, EvaluationOptions, is_paired
from unet3d.jobs.finished import FinishedRun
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
    """Runs that are given different sources have errors that say nothing about each other."""
    conditioner = pipeline.denoiser.conditioner
    if not is_paired(pipeline):
        return "generates scans"
    degraded = {name: getattr(conditioner, name, None) for name in ("thickness", "noise")}
    return next((f"restores {k} {v:g}" for k, v in degraded.items() if v), "translates images")


def _require_alike(runs: Sequence[FinishedRun]) -> None:
    """Everything that could be refused is looked at before any run is sampled."""
    for run in runs:
        if run.config.trains_autoencoder:
            raise InputError(f"{run.path} is an autoencoder. Evaluate it on its own.")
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


def _held_out_by_all(runs: Sequence[FinishedRun]) -> list[_Cases]:
    """For each run, its own cached copies of the same scans. Their content names them."""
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
    first: FinishedRun

    @cached_property
    def extractor(self) -> Extractor:
        return self.options.features()

    @cached_property
    def described(self) -> Descriptors:
        geometry = self.first.real_scans().geometry
        return describe_all(self.real, geometry, self.extractor, "real")

    def _errors(self, run: FinishedRun, pipeline: VolumePipeline, cases: _Cases) -> list[float]:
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
        self, run: FinishedRun, pipeline: VolumePipeline, cases: _Cases
    ) -> tuple[dict[str, Figure], Sequence[Scan]]:
        options, geometry = self.options, self.first.real_scans().geometry
        generation = pipeline.generation(options.seed, options.steps)
        count = options.count_for(pipeline)
        samples = draw_samples(run, generation, cases, count, options.hardware()[1])
        groups = Groups([scan.group or scan.name for scan in self.real], count)
        title = f"Validation error ({geometry.modality.unit})"
        errors = Groups(groups.patients).mean_of_scans(self._errors(run, pipeline, cases))
        figures = {"val_error": Figure(title, errors)}
        if min(len({*groups.patients}), count) >= FEWEST:
            described = describe_all(samples, geometry, self.extractor, "synthetic")
            figures |= sample_figures(self.described, described, groups, geometry)
        screen = MemorisationCheck(run.real_scans(), run.config.data.augment.zoom_range)
        matches = screen_all(screen, samples)
        if screen.threshold is not None:
            flagged = [100 * screen.flags(match) for match in matches]
            figures["copies"] = Figure("Flagged as copies (%)", groups.mean_of_samples(flagged))
        follow = pipeline.denoiser.conditioner.follows_images
        return figures, showable(samples, screen, matches, follow) if options.shareable else samples

    def _of_pairs(
        self, run: FinishedRun, pipeline: VolumePipeline, cases: _Cases
    ) -> tuple[dict[str, Figure], Sequence[Scan]]:
        options, figures = self.options, {}
        generation = pipeline.generation(options.seed, options.steps)
        count, unit = options.count_for(pipeline), pipeline.geometry.modality.unit
        report = evaluate_pairs(run, pipeline, generation, count, options.hardware()[1], cases)
        *methods, _ = report.errors  # A regressor's one result is its mean too.
        results = {"": methods[0]} | ({f", mean of {count}": methods[-1]} if count > 1 else {})
        for ending, method in results.items():
            for key, title in {"mae": f"MAE ({unit})", "psnr": "PSNR (dB)", "ssim": "SSIM"}.items():
                values = Groups(report.patients).mean_of_scans(
                    [e[key] for e in report.errors[method]]
                )
                figures[key + "_of_mean" * bool(ending)] = Figure(
                    title + ending, values, key != "mae"
                )
        shown = [Scan.held(pair.name, own[methods[0]]) for pair, own in report.shown]
        return figures, [] if options.shareable else shown

    def __call__(self, run: FinishedRun, cases: _Cases) -> Judged:
        options, pipeline = self.options, run.pipeline()
        device, precision = options.checked_hardware(pipeline.unet)
        pipeline, keys = pipeline.to(device), comparable(as_keys(run.config))
        made = sampled_with(pipeline.generation(options.seed, options.steps), precision)
        settings = run.measured(pipeline.unet) | {"samples": made}
        measure = self._of_pairs if is_paired(pipeline) else self._of_samples
        curves = {
            name: [
                (at["step"], at[name]) for at in logged(run.folder, name) if math.isfinite(at[name])
            ]
            for name in comparison_page.CURVES
        }
        del keys["run.dir"]
        path, keys = ("", without_paths(keys)) if options.shareable else (str(run.path), keys)
        return Judged(path, keys, settings, curves, *measure(run, pipeline, cases))


def compare(paths: Sequence[Path], options: EvaluationOptions) -> Evaluated:
    trusted = options.trust_remote_code
    runs = [
        FinishedRun(p, options.checkpoint, options.real, trust_remote_code=trusted) for p in paths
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
    if is_paired(pipeline):
        names = [scan.name for scan in judged[0].shown]
        count, shown = count * len(real), [scan for scan in real if scan.name in names]
    else:
        shown = [] if options.shareable else real
        if "distance" not in judged[0].figures:
            notes.append(f"Figures of the samples need {FEWEST} patients and {FEWEST} samples.")
    if any(len(run.cohort.validation) > len(real) < MOST_SCANS for run in runs):
        notes.append("The runs hold different scans out, so only those that all share are used.")
    counts = {"held_out": len(real), "samples": count}
    found = Comparison(judged, pipeline.geometry, counts, shown, notes)
    return Evaluated(str(found), found.as_json(), comparison_page.render(found, options.shareable))
