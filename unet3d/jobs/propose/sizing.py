"""Size a proposed run: time or estimate its steps, and fit its length to the cohort and budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from unet3d.checks.audit.result import Audit
from unet3d.checks.doctor.convolutions import check_convolutions
from unet3d.checks.planner.job import JobPlan
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.targets import Target
from unet3d.config import build
from unet3d.config.keys import with_keys
from unet3d.config.load import check_conflicts
from unet3d.config.schema import Config
from unet3d.data.cohort.cases import Cohort
from unet3d.jobs.cohort import described, with_sides
from unet3d.jobs.propose.length import (
    IMPORT_SECONDS,
    MOST_EPOCHS,
    Costs,
    checkpoint_estimate,
    counted_costs,
    epoch_steps,
    fit_length,
    most_steps,
    run_seconds,
    whole_tenths,
)
from unet3d.jobs.propose.request import Budget
from unet3d.jobs.propose.timing import Trial
from unet3d.runtime.devices import cpu_has_bf16
from unet3d.runtime.errors import InputError

_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.025, 30.0
_SHORT = 0.25  # Of the recipe's own length, or of what the cohort can bear if that is less.


@dataclass(frozen=True)
class Proposal:
    config: Config
    notes: list[str]
    seconds: float | None  # What the run should take, if it was given a time.


def count_weights(config: Config) -> int:
    blueprint = build.blueprint(config)
    blueprint.channels()  # Opens the space and fits the condition, on real tensors.
    with torch.device("meta"):
        return blueprint.network().num_parameters()


def _on_this_cpu(config: Config) -> Config:
    hardware = replace(config.hardware, threads=torch.get_num_threads())
    if cpu_has_bf16():
        network = build.blueprint(config).network()
        if check_convolutions(torch.device("cpu"), "bf16", network) is None:
            hardware = replace(hardware, precision="bf16")
    return replace(config, hardware=hardware)


def planned_costs(config: Config, card: Target) -> Costs:
    job = JobPlan(config, Planner(card))
    # An autoencoder that is still to be trained gets half of the time.
    plans = [stage.plan for stage in (job.training, job.autoencoder) if stage]
    seconds = [plan.estimated_seconds for plan in plans if plan.estimated_seconds]
    if not seconds:
        raise InputError(
            f"The planner does not know the speed of the {card.name}, and a run on latents cannot "
            "be timed before its autoencoder exists. Name a similar card with --gpu."
        )
    communication = job.training.plan.communication_seconds
    costs = counted_costs(config, seconds[0] - communication, communication)
    checkpoint = sum(checkpoint_estimate(plan.parameters) for plan in plans)
    step = len(plans) * seconds[0]
    return replace(costs, step=step, checkpoint=checkpoint, start=len(plans) * IMPORT_SECONDS)


def cohort_of(config: Config, audit: Audit) -> Cohort:
    training, validation = (
        [case for name, case in audit.survey.cached.items() if audit.sides.get(name) == side]
        for side in ("training", "validation")
    )
    if not training:
        raise InputError(f"{config.data.root} leaves no case to train on, so none can be timed.")
    return with_sides(described(Cohort(training, validation), config, audit.survey), config)


def _trial(config: Config, audit: Audit, budget: Budget) -> Trial:
    if config.space.name == "latent":
        raise InputError(
            "A run on latents cannot be timed on a CPU before its scans are encoded. Name a card "
            "with --gpu, give a smaller data.shape, or leave the time out."
        )
    seconds = min(_TIMED_SHARE * (budget.seconds or 0), _MOST_TIMED_SECONDS)
    return Trial(build.blueprint(config, cohort_of(config, audit)), seconds)


def _communication_seconds(config: Config, card: Target | None) -> float:
    return Planner(card).plan(config).communication_seconds if card and card.processes > 1 else 0


def step_seconds(config: Config, audit: Audit, budget: Budget) -> float:
    if budget.card and not budget.is_here:
        return planned_costs(config, budget.card).step
    return _trial(config, audit, budget).step + _communication_seconds(config, budget.card)


def _costs(config: Config, audit: Audit, budget: Budget) -> tuple[Costs, str]:
    """Return them with a few words on where they come from."""
    card = budget.card
    if budget.seconds is None:
        return counted_costs(config), ""
    if card and (not budget.is_here or config.space.name == "latent"):
        method = f"by the planner's estimate for {card.processes} x {card.name}"
        return planned_costs(config, card), method
    costs = _trial(config, audit, budget).costs()
    step = costs.step + _communication_seconds(config, card)
    return replace(costs, step=step), "as timed on this machine"


def with_length(config: Config, audit: Audit, asked: Mapping[str, Any], budget: Budget) -> Proposal:
    """Make the run as long as both the cohort and the time allow, unless its length is `asked`."""
    config = with_keys(config if budget.card else _on_this_cpu(config), asked)
    check_conflicts(config)
    recipe, patients, seconds = config.train, audit.training_patients, budget.seconds
    epoch = epoch_steps(config, patients, budget.processes)
    bearable = most_steps(epoch)
    if build.blueprint(config).is_local:  # It is small, and never sees a whole scan.
        bearable = max(bearable, recipe.steps)
    own = math.ceil(recipe.epochs * epoch) if recipe.epochs else recipe.steps
    is_asked = "train.steps" in asked or asked.get("train.epochs") is not None
    most = own if is_asked else bearable if seconds else min(own, bearable)

    costs, method = _costs(config, audit, budget)
    train = fit_length(config, costs, audit.held_out, None if is_asked else seconds, most, epoch)
    unit = "passes over every voxel" if config.data.patch else "epochs"
    notes = [f"{train.steps:,} steps are {train.steps / epoch:,.0f} {unit} of {patients} patients."]
    if seconds:
        runs = 2 if config.needs_autoencoder else 1
        train = replace(train, minutes=whole_tenths((seconds - costs.start) / runs))
        seconds = min(run_seconds(config, train, costs, audit.held_out), seconds)
        timing = f"{seconds / 60:,.1f} minutes, at {costs.step:.2g} s a step {method}"
        notes.append(f"They take about {timing}.")
    if train.steps > bearable:
        notes.append(f"A model may copy its scans after {MOST_EPOCHS} epochs, and is then stopped.")
    elif train.steps == bearable and not is_asked:
        early = " So it will end early." if budget.seconds else ""
        notes.append(f"A longer run would start to copy so few patients.{early}")
    elif train.steps < _SHORT * min(own, bearable):
        notes.append(
            f"The recipe is made for {min(own, bearable):,} steps, so expect poor samples. "
            "Give it more time, or a smaller data.shape."
        )
    return Proposal(with_keys(replace(config, train=train), asked), notes, seconds)
