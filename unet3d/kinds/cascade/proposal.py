"""Propose a cascade: a base model's proposal, with stages above it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from unet3d.checks.audit.result import run_audit
from unet3d.config.keys import with_keys
from unet3d.config.load import check_conflicts, load_config
from unet3d.config.schema import CascadeConfig, Config, DataConfig
from unet3d.config.user_keys import is_within
from unet3d.data.findings import show_shape
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.length import (
    FEWEST_STEPS,
    IMPORT_SECONDS,
    MOST_EPOCHS,
    TooShortError,
    counted_costs,
    epoch_steps,
    most_steps,
    whole_tenths,
)
from unet3d.jobs.propose.request import Request, case_needs
from unet3d.kinds.cascade.grids import (
    BASE_VOXELS_ON_A_CARD,
    BASE_VOXELS_ON_A_CPU,
    choose_factors,
    propose_final_grid,
)
from unet3d.kinds.cascade.parts import cascade_obstacles, combined, pooled, stage_configs
from unet3d.kinds.single.proposal import SingleProposer
from unet3d.runtime.errors import InputError

if TYPE_CHECKING:
    from unet3d.jobs.propose.sizing import Proposal

STRATEGY = ("experiment", "space", "model", "data.patch")
_LEAST_SECONDS = 10 * 60  # With less, a single model on a coarser grid is the better use of them.
_START_SECONDS = 3 * IMPORT_SECONDS  # A part starts afresh, and ends by sampling the coarser ones.
_LEEWAY = 1.5  # A base that its cohort limits may take this many times as long as was timed.


class _StageCost(NamedTuple):
    config: Config
    share: float  # Of the stages' time.
    step: float  # In seconds.
    previews: float


def _obstacles(request: Request) -> list[str]:
    config = request.config
    obstacles = list(cascade_obstacles(config))
    if config.train.init_from and request.writes:
        obstacles.append(
            "A cascade that is fine-tuned takes its config from its source. Drop --write-config, "
            f"and train with train.init_from={config.train.init_from} data.root={request.root}."
        )
    if config.cascade.coarse and request.writes:
        obstacles.append("The audit proposes a base model too. Set cascade.coarse when you train.")
    return obstacles


def refuse_impossible_cascade(request: Request) -> None:
    if obstacles := _obstacles(request):
        raise InputError(" ".join(obstacles))


def wants_cascade(request: Request) -> bool:
    """Before the scans are read, this also refuses what no cascade can do."""
    config, budget = request.config, request.budget
    if request.flags.get("cascade") or config.cascade.factors:
        refuse_impossible_cascade(request)
        return True
    # It has been measured on CT and on a CPU alone.
    is_measured = config.data.modality == "ct" and budget.card is None
    names_a_strategy = any(is_within(key, STRATEGY) for key in request.typed_keys)
    is_open = "cascade" not in request.flags and not (_obstacles(request) or names_a_strategy)
    return is_open and is_measured and (budget.seconds or 0) >= _LEAST_SECONDS


class CascadeProposer(SingleProposer):
    base_share_on_a_cpu, base_share_on_a_card = 0.2, 0.4  # Of the time.

    @property
    def base_voxels(self) -> int:
        """The largest grid for the base model."""
        return BASE_VOXELS_ON_A_CARD if self.request.budget.card else BASE_VOXELS_ON_A_CPU

    def grid(self, data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
        on_a_card = self.request.budget.card is not None
        return propose_final_grid(data, profiles, on_a_card, self.base_voxels)

    def factors(self) -> list[list[int]]:
        audit, given = self.audit, self.request.config.cascade
        return given.factors or choose_factors(audit.data.shape, audit.spacing, self.base_voxels)

    def _stages(self) -> CascadeConfig:
        """Return the stages' settings, which for a card are those of `experiment=cascade`."""
        card, given, factors = self.request.budget.card, self.request.config.cascade, self.factors()
        if card is None or self.request.experiment:
            return replace(given, factors=factors)
        asked = {key: value for key, value in self.asked.items() if is_within(key, ["cascade"])}
        ready = with_keys(load_config(["experiment=cascade"]), asked)
        return replace(ready.cascade, factors=factors)

    @property
    def base_share(self) -> float:
        return self.base_share_on_a_card if self.request.budget.card else self.base_share_on_a_cpu

    def _costs(self, config: Config, seconds: float) -> list[_StageCost]:
        from unet3d.jobs.propose.sizing import step_seconds

        stages, costs = stage_configs(config, Path())[1:], []
        for stage in stages:
            # The last stage draws the grain and the edges, so it gets two shares.
            share = (1 + (stage is stages[-1])) / (len(stages) + 1)
            budget = replace(self.request.budget, seconds=seconds * share - _START_SECONDS)
            # A step's cost depends on its patches alone, so the final grid's scans serve them all.
            alone = replace(stage, cascade=replace(stage.cascade, coarse=None))
            step = step_seconds(alone, self.audit, budget)
            passes = stage.train.preview_count * stage.cascade.sampling_steps
            previews = passes * counted_costs(stage, step).sampling_step
            costs.append(_StageCost(stage, share, step, previews))
        return costs

    def _too_short(self, costs: list[_StageCost], base_seconds: float = 0.0) -> TooShortError:
        """Name a time in which every part fits its share, with leeway for the next timing."""
        stages = max((_START_SECONDS + c.previews + FEWEST_STEPS * c.step) / c.share for c in costs)
        least = max(base_seconds / self.base_share, stages / (1 - self.base_share))
        cause = f"The time is too short for a cascade with {len(costs) + 1} parts"
        return TooShortError(cause, _LEEWAY * least)

    def _within(self, config: Config, seconds: float) -> tuple[CascadeConfig, float]:
        """Share `seconds` among the stages. Return them, and the seconds that they leave unused."""
        costs, budget = self._costs(config, seconds), self.request.budget
        times = [seconds * each.share - _START_SECONDS for each in costs]
        steps, unused = [], 0.0
        for (stage, _, step, previews), time in zip(costs, times, strict=True):
            if (fitting := int((time - previews) / step)) < FEWEST_STEPS:
                raise self._too_short(costs)
            # A stage is small and never sees a whole scan, so it may take the recipe's steps.
            epoch = epoch_steps(stage, self.audit.training_patients, budget.processes)
            steps.append(min(fitting, max(most_steps(epoch), stage.train.steps)))
            if "cascade.steps" in self.asked:
                steps[-1] = stage.train.steps
            unused += max(fitting - steps[-1], 0) * step
        return replace(config.cascade, steps=steps, minutes=list(map(whole_tenths, times))), unused

    def proposal(self) -> "Proposal":
        """The audit is on the final grid. Scans that are small enough get a single model."""
        audit, given, budget = self.audit, self.request.config, self.request.budget
        if not (cascade := self._stages()).factors:
            without = replace(given, cascade=replace(given.cascade, factors=[]))
            single = self.one_model(audit, without, self.asked, budget)
            return replace(single, notes=[*single.notes, "These scans need no super-resolution."])
        check_conflicts(replace(given, data=audit.data, cascade=cascade))

        # Training will find the base model's volumes cached.
        base_data = pooled(audit.data, combined(cascade.factors))
        base_audit = run_audit(base_data, given.split_seed, **case_needs(given))
        grid = {key: getattr(audit.data, key) for key in ("shape", "spacing", "pooling")}

        def propose_base(seconds: float | None) -> tuple["Proposal", Config]:
            base = self.one_model(
                base_audit,
                replace(given, cascade=replace(given.cascade, factors=[])),
                {key: each for key, each in self.asked.items() if not is_within(key, ["cascade"])},
                replace(budget, seconds=seconds),
            )
            data = replace(base.config.data, **grid)
            return base, replace(base.config, data=data, cascade=cascade)

        base_seconds = budget.seconds and self.base_share * budget.seconds
        try:
            base, config = propose_base(base_seconds)
        except TooShortError as error:  # It speaks of the base's share alone.
            costs = self._costs(propose_base(None)[1], budget.seconds or 0)
            raise self._too_short(costs, error.seconds) from None
        seconds, total = None, []
        if budget.seconds and base_seconds and base.seconds:
            if budget.is_here:  # Its steps were timed, so the time that it cannot use is known.
                base_seconds = min(_LEEWAY * base.seconds + _START_SECONDS, base_seconds)
            train = replace(config.train, minutes=whole_tenths(base_seconds - IMPORT_SECONDS))
            cascade, unused = self._within(config, budget.seconds - base_seconds)
            config = replace(config, train=train, cascade=cascade)
            seconds = budget.seconds - base_seconds + base.seconds - unused
            total = [f"All parts together take about {seconds / 60:,.1f} minutes."]
            if unused and "cascade.steps" not in self.asked:
                total.append(f"The stages end early too, after {MOST_EPOCHS} epochs or more.")
        factors = ", then ".join(map(show_shape, cascade.factors))
        steps = ", then ".join(f"{count:,}" for count in cascade.steps)
        note = (
            f"That is the base model, at {show_shape(base_data.shape)}. Super-resolution by "
            f"{factors} takes it to {show_shape(audit.data.shape)}, in {steps} steps."
        )
        return replace(base, config=config, notes=[*base.notes, note, *total], seconds=seconds)
