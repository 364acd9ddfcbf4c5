"""How long a proposed run is, and how often it stops to validate and to draw previews."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from unet3d.config.schema import Config, TrainConfig
from unet3d.diffusion.patches import patch_spans
from unet3d.runtime.errors import InputError

MONITORING_SHARE = 0.2  # Of a run's time, at most, goes to validation and previews.
_PASSES_A_STEP = 3  # Backward costs about twice as much as forward.
_PASSES_A_CASE = 8  # Four for the validation loss, and four for the validation error.
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class Costs:
    """In seconds, or all in some other unit."""

    step: float
    validation_case: float
    sampling_step: float  # For one whole volume, without guidance.
    scoring: float = 0.0  # Of one sample.
    scoring_setup: float = 0.0  # Once, to describe the real scans.
    checkpoint: float = 0.0
    start: float = 0.0  # Once, before the first step.


def counted_costs(config: Config, compute: float = 1.0, communication: float = 0.0) -> Costs:
    """By counting the network's passes, if those of one step take `compute`."""
    train, data = config.train, config.data
    forward = compute / (_PASSES_A_STEP * train.batch_size * train.accumulation)
    sides = zip(data.shape, data.patch or data.shape, strict=True)
    windows = math.prod(len(patch_spans(size, side)) for size, side in sides)
    return Costs(compute + communication, _PASSES_A_CASE * forward, windows * forward)


@dataclass(frozen=True)
class _Monitoring:
    """What a run measures. Each kind is spread evenly, and its last falls on the last step."""

    validations: int
    validation_cases: int
    quality_samples: int
    previews: int
    preview_count: int

    def cost(self, config: Config, costs: Costs, held_out: int) -> float:
        def sampling(times: int) -> float:
            """One sample each time. The guide doubles the work in the second half of the run."""
            guided = min(times // 2 + 1, times) if config.keeps_guide else 0
            return (times + guided) * config.train.preview_steps * costs.sampling_step

        total = self.preview_count * sampling(self.previews)
        total += self.validations * min(self.validation_cases, held_out) * costs.validation_case
        if self.validations and self.quality_samples:
            each = sampling(self.validations) + self.validations * costs.scoring
            total += costs.scoring_setup + self.quality_samples * each
        return total


def _ever_lighter(train: TrainConfig, steps: int) -> Iterator[_Monitoring]:
    """The recipe's own monitoring first. It is made rarer, then smaller, and at last left out."""

    def times(every: int) -> int:
        return math.ceil(max(steps, train.steps) / every) if every else 0

    plan = _Monitoring(
        times(train.validate_every),
        train.validation_cases,
        train.quality_samples,
        times(train.preview_every),
        train.preview_count,
    )
    yield plan
    while plan.validations > 1 or plan.previews > 1:
        validations = plan.validations - max(plan.validations // 4, int(plan.validations > 1))
        plan = replace(plan, validations=validations, previews=math.ceil(plan.previews / 2))
        yield plan
    yield (plan := replace(plan, quality_samples=0))
    yield (plan := replace(plan, preview_count=1, validation_cases=min(plan.validation_cases, 2)))
    yield (plan := replace(plan, previews=0))
    yield replace(plan, validations=0)


def _scheduled(train: TrainConfig, plan: _Monitoring, steps: int) -> TrainConfig:
    def every(times: int) -> int:
        return math.ceil(steps / times) if times else 0

    return replace(
        train,
        steps=steps,
        warmup_steps=min(train.warmup_steps, steps // 10),
        checkpoint_every=min(train.checkpoint_every, every(plan.validations) or steps),
        validate_every=every(plan.validations),
        validation_cases=plan.validation_cases,
        quality_samples=plan.quality_samples,
        preview_every=every(plan.previews),
        preview_count=plan.preview_count,
    )


def fit_length(config: Config, costs: Costs, held_out: int, seconds: float | None) -> TrainConfig:
    """Fill `seconds` with steps, or else keep the recipe's. `held_out` counts validation cases."""
    train = config.train
    step = costs.step + costs.checkpoint / train.checkpoint_every
    most = train.steps if seconds is None else int((seconds - costs.start) / step)
    for plan in _ever_lighter(train, most):
        monitoring, steps = plan.cost(config, costs, held_out), most
        if seconds is not None:
            steps -= math.ceil((monitoring + costs.checkpoint) / step)
        if steps >= _FEWEST_STEPS and monitoring <= MONITORING_SHARE * (monitoring + steps * step):
            return _scheduled(train, plan, steps)
    least = math.ceil((costs.start + costs.checkpoint + (_FEWEST_STEPS + 1) * step) / 60)
    raise InputError(
        f"The time is too short for {_FEWEST_STEPS} steps: one takes {costs.step:.2g} s, and the "
        f"start {costs.start:.0f} s. Give --minutes {least} or more, or a smaller data.shape."
    )
