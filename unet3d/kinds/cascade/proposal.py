"""From an audit to a cascade's experiment file: a base model's proposal, with stages above it."""

import math
from dataclasses import replace
from pathlib import Path

from unet3d.jobs.propose.length import MOST_EPOCHS, epoch_steps, most_steps
from unet3d.checks.audit.result import Audit, run_audit
from unet3d.kinds.cascade.grids import base_time, choose_factors, stage_times
from unet3d.config import build
from unet3d.kinds.cascade.parts import combined, pooled, stage_configs
from unet3d.config.load import check_conflicts
from unet3d.config.schema import CascadeConfig, Config
from unet3d.data.findings import show_shape
from unet3d.jobs.propose.sizing import (
    Proposal,
    Request,
    cohort_of,
    grid_spacing,
    planned_costs,
    propose_experiment,
    timing_seconds,
    whole_tenths,
)
from unet3d.jobs.train import noise_level
from unet3d.jobs.train.timing import IMPORT_SECONDS, timed_stage_step
from unet3d.runtime.errors import InputError

_PASSES_A_STEP = 3  # Backward costs about twice as much as forward.
_FEWEST_STEPS = 10
_START_SECONDS = 3 * IMPORT_SECONDS  # A part starts afresh, and ends by sampling the coarser ones.
_LEEWAY = 1.5  # A base that its cohort limits may take this many times as long as was timed.


def _step_seconds(stage: Config, audit: Audit, request: Request, seconds: float) -> float:
    if request.card and not request.is_here:
        return planned_costs(stage, request.card).step
    # A step's cost depends on its patches alone, so the final grid's scans serve every stage.
    cohort = cohort_of(stage, audit)
    return timed_stage_step(build.blueprint(stage), cohort, timing_seconds(seconds))


def _sampling_steps(stage: Config) -> float:
    """Return what a stage spends on sampling at its end, counted in its own training steps."""
    assert stage.data.patch is not None
    volume, crop = math.prod(stage.data.shape), math.prod(noise_level.CROP)
    tried = min(crop * math.prod(stage.cascade.factors[0]), volume) * len(noise_level.LEVELS)
    voxels = stage.train.preview_count * volume + noise_level.SAMPLES * tried
    trained = _PASSES_A_STEP * stage.train.batch_size * math.prod(stage.data.patch)
    return stage.cascade.sampling_steps * voxels / trained


def _fitted_stages(
    config: Config, audit: Audit, request: Request, seconds: float
) -> tuple[CascadeConfig, float]:
    """Share `seconds` among the stages. Return them, and the seconds that they leave unused."""
    stages = stage_configs(config, Path())[1:]
    times = [share - _START_SECONDS for share in stage_times(seconds, len(stages))]
    steps, unused = [], 0.0
    for stage, time in zip(stages, times, strict=True):
        step = _step_seconds(stage, audit, request, time)
        fitting = int(time / step - _sampling_steps(stage))
        if fitting < _FEWEST_STEPS:
            raise InputError(
                f"The time is too short for a cascade with {len(stages) + 1} parts. Give more "
                "--minutes, or a smaller data.shape."
            )
        # A stage is small and never sees a whole scan, so it may always take the recipe's steps.
        bearable = most_steps(epoch_steps(stage, audit.training_patients, request.processes))
        steps.append(min(fitting, max(bearable, stage.train.steps)))
        if "cascade.steps" in request.asked:
            steps[-1] = stage.train.steps
        unused += max(fitting - steps[-1], 0) * step
    minutes = [whole_tenths(time) for time in times]
    return replace(config.cascade, steps=steps, minutes=minutes), unused


def propose_cascade(audit: Audit, given: Config, request: Request) -> Proposal:
    """`audit` is on the final grid. Scans that are small enough get a single model."""
    shape, on_a_card = audit.data.shape, request.card is not None
    factors = given.cascade.factors or choose_factors(shape, grid_spacing(audit), on_a_card)
    if not factors:
        single = propose_experiment(audit, given, request)
        return replace(single, notes=[*single.notes, "These scans need no cascade."])
    check_conflicts(
        replace(given, data=audit.data, cascade=replace(given.cascade, factors=factors))
    )
    # Training will find the base model's volumes cached.
    base_data = pooled(audit.data, combined(factors))
    base_audit = run_audit(base_data, given.split_seed, [], **build.blueprint(given).case_needs())
    base_request = replace(
        request,
        asked={key: value for key, value in request.asked.items() if not key.startswith("cascade")},
        seconds=request.seconds and base_time(request.seconds, on_a_card),
    )
    alone = replace(given, cascade=replace(given.cascade, factors=[]))
    base = propose_experiment(base_audit, alone, base_request)

    grid = {key: getattr(audit.data, key) for key in ("shape", "spacing", "pooling")}
    data, cascade = replace(base.config.data, **grid), replace(given.cascade, factors=factors)
    config = replace(base.config, data=data, cascade=cascade)
    seconds, total = None, []
    if request.seconds and base_request.seconds and base.seconds:
        allowed = base_request.seconds
        if request.is_here:  # Its steps were timed, so the time that it cannot use is known.
            allowed = min(_LEEWAY * base.seconds + _START_SECONDS, allowed)
        train = replace(config.train, minutes=whole_tenths(allowed - IMPORT_SECONDS))
        cascade, unused = _fitted_stages(config, audit, request, request.seconds - allowed)
        config = replace(config, train=train, cascade=cascade)
        seconds = request.seconds - allowed + base.seconds - unused
        total = [f"All parts together take about {seconds / 60:,.1f} minutes."]
        if unused and "cascade.steps" not in request.asked:
            total.append(f"The stages end early too, after {MOST_EPOCHS} epochs or more.")
    listed = ", then ".join(show_shape(each) for each in factors)
    steps = ", then ".join(f"{count:,}" for count in cascade.steps)
    note = (
        f"That is the base model, at {show_shape(base_data.shape)}. Super-resolution by {listed} "
        f"takes it to {show_shape(shape)}, in {steps} steps."
    )
    return Proposal(config, [*base.notes, note, *total], seconds)
