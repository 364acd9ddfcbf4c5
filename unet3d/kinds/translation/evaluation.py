"""Judge a model that translates or restores images, on its held-out pairs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unet3d.data.geometry.framing import body_mask
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.replicates import Groups
from unet3d.evaluation.report.report import (
    GOOD_ENOUGH,
    INVENTED_DETAIL,
    MAY_SHARE,
    WHAT_NEXT,
    Answer,
    Report,
)
from unet3d.evaluation.scans import Scan, evenly
from unet3d.jobs.evaluate.compare import Contestant
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.trained_run import TrainedRun
from unet3d.kinds.translation import baselines
from unet3d.kinds.translation.baselines import Baseline, Pair
from unet3d.kinds.translation.metrics import PairedErrors
from unet3d.kinds.translation.report import paired_report
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.pipeline.settings import SamplingSettings
from unet3d.reports.montage import display_window
from unet3d.runtime.console import progress_bar
from unet3d.runtime.devices import autocast
from unet3d.runtime.errors import InputError
from unet3d.structs import SLICE_OFFSETS, SOURCE, VALID, Window

_TUNED_ON = 16  # Scans, for a baseline's settings.


def source_window(pipeline: VolumePipeline) -> Window:
    scale = pipeline.preprocessing.scale_of(SOURCE)
    return display_window(replace(pipeline.geometry, window=scale.window, modality=scale.modality))


def _pair(
    run: TrainedRun,
    pipeline: VolumePipeline,
    settings: SamplingSettings,
    case: CachedCase,
    index: int,
) -> tuple[Pair, PlacedInputs]:
    example = plain_batch(case, run.cohort.vocabulary)
    placed = pipeline.prepare_like(example, settings, index)
    inputs, centres = placed.tensors, None
    scan = pipeline.scale.denormalise(case.load())[0]
    body = body_mask(scan, pipeline.geometry.modality)
    body = body if body.any() else ~body
    if VALID in example.images:
        body &= example.images[VALID][0, 0].numpy() > 0.5
    if SLICE_OFFSETS in inputs:
        offsets = inputs[SLICE_OFFSETS][0].numpy()
        centres = -offsets[:, 0] / (np.ptp(offsets[0]) / max(offsets.shape[1] - 1, 1) or 1)
    source = pipeline.preprocessing.scale_of(SOURCE).denormalise(inputs[SOURCE][0].numpy())[0]
    patient = run.cohort.patients.get(case.name, case.name)
    return Pair(case.name, patient, scan, body, source, centres), placed


def _baseline(pipeline: VolumePipeline, pairs: list[Pair]) -> tuple[str, Baseline]:
    degradation = pipeline.denoiser.conditioner.source_degradation
    modality = pipeline.geometry.modality
    if degradation and degradation.thickness:
        return "Cubic interpolation", baselines.cubic_interpolation
    if degradation:
        return baselines.best_gaussian_filter(pairs)
    if pipeline.preprocessing.scale_of(SOURCE).modality is modality and modality.is_absolute:
        return baselines.best_gaussian_filter(pairs)  # As for low-dose or cone-beam CT.
    return baselines.one_value(pairs, modality.air, modality.unit)


def evaluate_pairs(
    run: TrainedRun,
    pipeline: VolumePipeline,
    settings: SamplingSettings,
    count: int,
    precision: str,
    cases: Sequence[CachedCase] = (),
) -> PairedErrors:
    """`count` samples are made for each pair: of `cases`, or of all that are held out."""
    cases = cases or run.cohort.examples(run.cohort.validation)
    tuning = (
        _pair(run, pipeline, settings, cases[at], at)[0] for at in evenly(len(cases), _TUNED_ON)
    )
    if not (pairs := [pair for pair in tuning if pair.body.any()]):
        raise InputError(
            f"{run.path} holds no pair out whose images share any of the body. Train with "
            "data.validation_fraction above 0, or mark some rows val in the manifest."
        )
    title, baseline = _baseline(pipeline, pairs)
    found = PairedErrors(pipeline.geometry)
    with progress_bar("Sampling", len(cases) * count, "volume") as bar:
        for index, case in enumerate(cases):
            pair, placed = _pair(run, pipeline, settings, case, index)
            if not pair.body.any():
                bar.update(count)
                continue
            samples = []
            for copy in range(count):
                with autocast(pipeline.device, precision):
                    (sample,) = pipeline.generate(settings, [placed], [copy * len(cases) + index])
                samples.append(sample.voxels[0])
                bar.update()
            mean = {f"Mean of {count}": np.mean(samples, axis=0)} if count > 1 else {}
            found.add(pair, {"One sample": samples[0], **mean, title: baseline(pair)})
    return found


def samples_for_each_pair(pipeline: VolumePipeline, count: int) -> int:
    """A regressor always gives the same result, so it is run once."""
    return 1 if pipeline.denoiser.objective.is_regression else count


def _answers(errors: PairedErrors) -> list[Answer]:
    method, *_, baseline = errors.errors
    gain, against = errors.gain(method), f"that of a plain baseline ({baseline})"
    if gain.high > gain.low > 0:
        text = f"A result's mean error is {gain.value:.0f}% lower than {against}."
        good = Answer(GOOD_ENOUGH, "They are worth trying", [text, INVENTED_DETAIL], "good")
        step = "Look at the cases below, and check on your own task that nothing is invented."
    else:
        text = f"A result's mean error is not surely lower than {against}."
        good = Answer(GOOD_ENOUGH, "That is not shown", [text], "unsure")
        step = "Train for longer or on more pairs, and hold more patients out."
    share = Answer(MAY_SHARE, "No", ["Each result shows the patient whom it was made from."], "bad")
    return [share, good, Answer(WHAT_NEXT, "", [step])]


def report_on(run: TrainedRun, pipeline: VolumePipeline, options: EvaluationOptions) -> Report:
    if options.synthetic:
        raise InputError("This model is judged on its held-out pairs. Drop --synthetic.")
    settings, precision = options.prepare(run, pipeline)
    count = samples_for_each_pair(pipeline, options.count_for(pipeline))
    sampled = {key: getattr(settings, key) for key in ("seed", "sampler", "steps", "guidance")}
    measured = run.measured(pipeline.unet) | {"samples": sampled | {"count": count}}
    errors = evaluate_pairs(run, pipeline, settings, count, precision)
    window = source_window(pipeline)
    report = paired_report(errors, str(run.path), measured, window, options.shareable)
    return replace(report, answers=_answers(errors))


class PairedContestant(Contestant):
    deciding = "mae"
    works_across_grids = False  # Its errors are voxel by voxel.

    def figures(self) -> tuple[dict[str, Metric], Sequence[Scan]]:
        pipeline, metrics = self.pipeline, {}
        count = self.reference.options.count_for(pipeline)
        drawn = samples_for_each_pair(pipeline, count)
        found = evaluate_pairs(self.run, pipeline, self.settings, drawn, self.precision, self.cases)
        *methods, _baseline = found.errors  # A regressor's one result is its mean too.
        variants = [("", "", methods[0])]
        if count > 1:
            variants.append(("_of_mean", f", mean of {count}", methods[-1]))
        for key_ending, title_ending, method in variants:
            plain = found.metrics(method)
            for key in ("mae", "psnr", "ssim"):
                errors = [each[key] for each in found.errors[method]]
                values = Groups(found.patients).mean_of_scans(errors)
                title, best = plain[key].title + title_ending, plain[key].best
                metrics[key + key_ending] = Metric.of_replicates(title, values, best)
        return metrics, [Scan.held(pair.name, results[methods[0]]) for pair, results in found.shown]
