"""From an audit to a cascade's experiment file: a base model's proposal, with stages above it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.checks.audit.experiment import cascade_yaml
from unet3d.checks.audit.result import Audit, run_audit
from unet3d.checks.audit.stages import (
    MOST_BASE_EPOCHS,
    base_time,
    choose_factors,
    propose_air_margin,
    stage_times,
)
from unet3d.config import build
from unet3d.config.cascade import combined, pooled, stage_configs
from unet3d.config.schema import Config
from unet3d.data.findings import show_shape
from unet3d.jobs.proposal import (
    Proposal,
    Request,
    as_trained,
    cohort_of,
    grid_spacing,
    planned_costs,
    propose_experiment,
    timing_seconds,
)
from unet3d.jobs.train import noise_level
from unet3d.jobs.train.timing import IMPORT_SECONDS, timed_stage_step
from unet3d.runtime.errors import InputError

_PASSES_A_STEP = 3  # Backward costs about twice as much as forward.
_FEWEST_STEPS = 10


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


def _stage_steps(
    stages: Sequence[Config], audit: Audit, request: Request, total_seconds: float
) -> list[int]:
    steps = []
    for stage, seconds in zip(stages, stage_times(total_seconds, len(stages)), strict=True):
        step = _step_seconds(stage, audit, request, seconds)
        # Each part starts afresh, and samples from the coarser ones when it ends.
        steps.append(int((seconds - 3 * IMPORT_SECONDS) / step - _sampling_steps(stage)))
    if min(steps) < _FEWEST_STEPS:
        raise InputError(
            f"The time is too short for a cascade with {len(stages) + 1} parts. Give more "
            "--minutes, or a smaller data.shape."
        )
    return steps


def propose_cascade(audit: Audit, given: Config, request: Request) -> Proposal:
    """`audit` is on the final grid. Scans that are small enough get a single model."""
    shape, on_a_card = audit.data.shape, request.card is not None
    factors = given.cascade.factors or choose_factors(shape, grid_spacing(audit), on_a_card)
    if not factors:
        single = propose_experiment(audit, given, request)
        return replace(single, notes=[*single.notes, "These scans need no cascade."])
    # Training will find the base model's volumes cached.
    data = propose_air_margin(audit.data, [*audit.survey.cached.values()])
    base_data = pooled(data, combined(factors))
    base_audit = run_audit(
        base_data, given.split_seed, [], False, **build.blueprint(given).case_needs()
    )
    base_request = replace(
        request,
        seconds=request.seconds and base_time(request.seconds, on_a_card),
        most_epochs=None if on_a_card else MOST_BASE_EPOCHS,
    )
    base = propose_experiment(base_audit, given, base_request, written_data=audit.data)

    cascade = replace(given.cascade, factors=factors)
    if request.seconds and base.seconds:
        config = as_trained(base.text + cascade_yaml(cascade), base.overrides, request.config_dir)
        stages = stage_configs(config, Path())[1:]
        left = request.seconds - base.seconds
        cascade = replace(cascade, steps=_stage_steps(stages, audit, request, left))
    listed = ", then ".join(show_shape(each) for each in factors)
    steps = ", then ".join(f"{count:,}" for count in cascade.steps)
    note = (
        f"That is the base model, at {show_shape(base_data.shape)}. Super-resolution by {listed} "
        f"takes it to {show_shape(shape)}, in {steps} steps."
    )
    text = base.text + cascade_yaml(cascade)
    return replace(base, text=text, notes=[*base.notes, note], seconds=request.seconds)
