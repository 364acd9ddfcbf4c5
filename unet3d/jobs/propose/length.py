"""How long a proposed run is, and how often it stops to validate and to draw previews."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from unet3d.config.schema import STAGE_NETWORK, Config, TrainConfig
from unet3d.diffusion.patches import patch_spans
from unet3d.runtime.errors import InputError

MOST_EPOCHS = 200  # Small models of 20 scans had begun to copy them after about 300.
MONITORING_SHARE = 0.2  # Of a run's time, at most, goes to validation and previews.
_VALIDATIONS = 8  # A run of MOST_EPOCHS has at least so many, whatever they cost.
_FEWEST_SCORED = 8
_PASSES_A_STEP = 3  # Backward costs about twice as much as forward.
_PASSES_A_CASE = 8  # Four for the validation loss, and four for the validation error.
FEWEST_STEPS = 10
IMPORT_SECONDS = 10  # About what a launcher and Python take before any of the job's own work.
_CHECKPOINT_SECONDS_A_PARAMETER = 24 / 200e6  # Its bytes and its export's, at a slow disk's speed.


class TooShortError(InputError):
    def __init__(self, cause: str, seconds: float) -> None:
        least, self.seconds = math.ceil(seconds / 60), seconds
        super().__init__(f"{cause}. Give --minutes {least} or more, or a smaller data.shape.")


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
    sides = zip(data.shape, data.example_shape, strict=True)
    windows: float = math.prod(len(patch_spans(size, side)) for size, side in sides)
    if config.model.class_name == STAGE_NETWORK:  # It takes a whole volume in one pass.
        windows = math.prod(data.shape) / math.prod(data.example_shape)
    return Costs(compute + communication, _PASSES_A_CASE * forward, windows * forward)


def checkpoint_estimate(parameters: int) -> float:
    return parameters * _CHECKPOINT_SECONDS_A_PARAMETER


def whole_tenths(seconds: float) -> float:
    """Return minutes, rounded down, so that a sum of them stays within its budget."""
    return max(math.floor(seconds / 6), 1) / 10


def epoch_steps(config: Config, patients: int, processes: int) -> float:
    """Return the steps that show the model each patient once, or as many voxels in patches."""
    train, data = config.train, config.data
    patches = math.prod(data.shape) / math.prod(data.example_shape)
    return patients * patches / (train.batch_size * train.accumulation * processes)


def most_steps(epoch: float) -> int:
    """Return the longest run that a cohort can bear, if one epoch takes this many steps."""
    return max(int(MOST_EPOCHS * epoch), FEWEST_STEPS)


@dataclass(frozen=True)
class _Monitoring:
    """What a run measures. Each kind is spread evenly, and its last falls on the last step."""

    validations: int
    validation_cases: int
    quality_samples: int
    previews: int
    preview_count: int

    @classmethod
    def of(cls, train: TrainConfig, steps: int) -> "_Monitoring":
        validations, previews = (
            math.ceil(steps / every) if every else 0
            for every in (train.validate_every, train.preview_every)
        )
        return cls(
            validations,
            train.validation_cases,
            train.quality_samples,
            previews,
            train.preview_count,
        )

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


def _ever_lighter(train: TrainConfig, steps: int, fewest: int) -> Iterator[_Monitoring]:
    """Yield the recipe's monitoring, and then ever less, down to `fewest` validations.

    The samples that are screened for copies go last.
    """
    plan = _Monitoring.of(train, steps)
    if plan.validations:
        plan = replace(plan, validations=max(plan.validations, _VALIDATIONS))
    yield plan
    while plan.validations > _VALIDATIONS or plan.previews > 1:
        validations = max(3 * plan.validations // 4, min(plan.validations, _VALIDATIONS))
        plan = replace(plan, validations=validations, previews=math.ceil(plan.previews / 2))
        yield plan
    yield (plan := replace(plan, quality_samples=min(plan.quality_samples, _FEWEST_SCORED)))
    yield (plan := replace(plan, preview_count=1, validation_cases=min(plan.validation_cases, 4)))
    while plan.validations > max(fewest, 1):
        yield (plan := replace(plan, validations=plan.validations - 1))
    if not fewest:
        yield (plan := replace(plan, previews=0))
        yield (plan := replace(plan, quality_samples=0))
        yield replace(plan, validations=0)


def _scheduled(train: TrainConfig, plan: _Monitoring, steps: int) -> TrainConfig:
    def every(times: int) -> int:
        return math.ceil(steps / times) if times else 0

    return replace(
        train,
        steps=steps,
        epochs=None,
        warmup_steps=min(train.warmup_steps, steps // 10),
        checkpoint_every=min(train.checkpoint_every, every(plan.validations) or steps),
        validate_every=every(plan.validations),
        validation_cases=plan.validation_cases,
        quality_samples=plan.quality_samples,
        preview_every=every(plan.previews),
        preview_count=plan.preview_count,
    )


def fit_length(
    config: Config, costs: Costs, held_out: int, seconds: float | None, most: int, epoch: float
) -> TrainConfig:
    """Plan a run of `most` steps, or of as many as fit in `seconds` if those are fewer.

    `held_out` counts the validation cases, and `epoch` the steps of one epoch.
    """
    train = config.train
    step = costs.step + costs.checkpoint / train.checkpoint_every

    def steps_beside(other_work: float) -> int:
        if seconds is None:
            return most
        return min(int((seconds - costs.start - costs.checkpoint - other_work) / step), most)

    longest = steps_beside(0)
    fewest = min(int(_VALIDATIONS * longest / most_steps(epoch)), _VALIDATIONS)
    for plan in _ever_lighter(train, max(longest, 1), fewest):
        monitoring = plan.cost(config, costs, held_out)
        steps = steps_beside(monitoring + plan.validations * costs.checkpoint)
        if monitoring <= MONITORING_SHARE * (monitoring + steps * step):
            break
    if steps >= min(FEWEST_STEPS, most):
        return _scheduled(train, plan, steps)
    raise TooShortError(
        f"The time is too short for {FEWEST_STEPS} steps: one takes {costs.step:.2g} s, and the "
        f"start {costs.start:.0f} s",
        costs.start + costs.checkpoint + monitoring + FEWEST_STEPS * step,
    )


def run_seconds(config: Config, train: TrainConfig, costs: Costs, held_out: int) -> float:
    """Return the whole time of a run that `train` describes, if nothing stops it early."""
    saves = math.ceil(train.steps / train.checkpoint_every)
    monitoring = _Monitoring.of(train, train.steps).cost(config, costs, held_out)
    return costs.start + train.steps * costs.step + saves * costs.checkpoint + monitoring
