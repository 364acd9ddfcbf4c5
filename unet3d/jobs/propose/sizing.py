"""From an audit to an experiment file: its strategy, its hardware settings and its length."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from unet3d.jobs.propose.length import (
    MOST_EPOCHS,
    Costs,
    counted_costs,
    epoch_steps,
    fit_length,
    most_steps,
    run_seconds,
)
from unet3d.checks.audit.result import Audit
from unet3d.kinds.single.strategies import choose_strategy, count_weights, with_warps
from unet3d.checks.doctor.convolutions import check_convolutions
from unet3d.checks.planner.job import JobPlan
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.targets import Target
from unet3d.config import build
from unet3d.config.keys import with_keys
from unet3d.config.load import check_conflicts
from unet3d.config.schema import Config
from unet3d.data.cohort.cases import Cohort
from unet3d.jobs.cohort import described
from unet3d.jobs.train.timing import IMPORT_SECONDS, checkpoint_estimate, timed_costs
from unet3d.runtime.devices import cpu_has_bf16
from unet3d.runtime.errors import InputError
from unet3d.runtime.memory import GIB

_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.025, 30.0
_SHORT = 0.25  # Of the recipe's own length, or of what the cohort can bear if that is less.


@dataclass(frozen=True)
class Request:
    asked: Mapping[str, Any]  # The keys that the user set, which every proposal keeps.
    keeps_network: bool  # Whether the user has settled the network and its space.
    card: Target | None  # None is this machine's CPU.
    is_here: bool  # Whether the run will be on this machine, so that its steps can be timed.
    seconds: float | None

    @property
    def processes(self) -> int:
        return self.card.processes if self.card else 1

    @property
    def gpu_gib(self) -> float | None:
        return None if self.card is None else self.card.memory / GIB


@dataclass(frozen=True)
class Proposal:
    config: Config
    notes: list[str]
    seconds: float | None  # What the run should take, if it was given a time.


def on_this_cpu(config: Config) -> Config:
    hardware = replace(config.hardware, threads=torch.get_num_threads())
    if cpu_has_bf16():
        network = build.blueprint(config).network()
        if check_convolutions(torch.device("cpu"), "bf16", network) is None:
            hardware = replace(hardware, precision="bf16")
    return replace(config, hardware=hardware)


def needs_autoencoder(config: Config) -> bool:
    return config.space.name == "latent" and config.space.autoencoder is None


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
    return described(Cohort(training, validation), config, audit.survey)


def timing_seconds(run_seconds: float) -> float:
    """Return how long to time the steps of a run that is to take this long."""
    return min(_TIMED_SHARE * run_seconds, _MOST_TIMED_SECONDS)


def grid_spacing(audit: Audit) -> list[float]:
    spacings = (case.spacing for case in audit.survey.cached.values())
    return [statistics.median(axis) for axis in zip(*spacings, strict=True)]


def _timed_costs(config: Config, audit: Audit, card: Target | None, seconds: float) -> Costs:
    if config.space.name == "latent":
        raise InputError(
            "A run on latents cannot be timed on a CPU before its scans are encoded. Name a card "
            "with --gpu, give a smaller data.shape, or leave the time out."
        )
    costs = timed_costs(build.blueprint(config), cohort_of(config, audit), timing_seconds(seconds))
    if card is None or card.processes == 1:
        return costs
    return replace(costs, step=costs.step + Planner(card).plan(config).communication_seconds)


def costs_of(config: Config, audit: Audit, request: Request) -> tuple[Costs, str]:
    """With a few words on where they come from."""
    card = request.card
    if request.seconds is None:
        return counted_costs(config), ""
    if card and (not request.is_here or config.space.name == "latent"):
        method = f"by the planner's estimate for {card.processes} x {card.name}"
        return planned_costs(config, card), method
    return _timed_costs(config, audit, card, request.seconds), "as timed on this machine"


def whole_tenths(seconds: float) -> float:
    """Return minutes, rounded down, so that a sum of them stays within its budget."""
    return max(math.floor(seconds / 6), 1) / 10


def _as_requested(config: Config, request: Request) -> Config:
    config = with_keys(config if request.card else on_this_cpu(config), request.asked)
    check_conflicts(config)
    return config


def with_length(config: Config, audit: Audit, request: Request) -> Proposal:
    """Make the run as long as both the cohort and the time allow, unless its length is asked."""
    config, seconds, asked = _as_requested(config, request), request.seconds, request.asked
    recipe, patients = config.train, audit.training_patients
    epoch = epoch_steps(config, patients, request.processes)
    bearable = most_steps(epoch)
    if config.inserts_lesions:  # Like a cascade's stage, it is small and sees no whole scan.
        bearable = max(bearable, recipe.steps)
    own = math.ceil(recipe.epochs * epoch) if recipe.epochs else recipe.steps
    is_asked = "train.steps" in asked or asked.get("train.epochs") is not None
    most = own if is_asked else bearable if seconds else min(own, bearable)

    costs, method = costs_of(config, audit, request)
    train = fit_length(config, costs, audit.held_out, None if is_asked else seconds, most, epoch)
    notes = [f"{train.steps:,} steps are {train.steps / epoch:,.0f} epochs of {patients} patients."]
    if seconds:
        runs = 2 if needs_autoencoder(config) else 1
        train = replace(train, minutes=whole_tenths((seconds - costs.start) / runs))
        seconds = min(run_seconds(config, train, costs, audit.held_out), seconds)
        timing = f"{seconds / 60:,.1f} minutes, at {costs.step:.2g} s a step {method}"
        notes.append(f"They take about {timing}.")
    if train.steps > bearable:
        notes.append(f"A model may copy its scans after {MOST_EPOCHS} epochs, and is then stopped.")
    elif train.steps == bearable and not is_asked:
        early = " So it will end early." if request.seconds else ""
        notes.append(f"A longer run would start to copy so few patients.{early}")
    elif train.steps < _SHORT * min(own, bearable):
        notes.append(
            f"The recipe is made for {min(own, bearable):,} steps, so expect poor samples. "
            "Give it more time, or a smaller data.shape."
        )
    return Proposal(with_keys(replace(config, train=train), asked), notes, seconds)


def propose_experiment(audit: Audit, given: Config, request: Request) -> Proposal:
    """`given` is the config that the audit's own overrides make."""
    data = replace(audit.data, on_error="skip") if audit.survey.errors else audit.data
    config, reason = replace(given, data=data), f"{given.space.name} space: as given"
    if not request.keeps_network:
        choice = choose_strategy(
            data, grid_spacing(audit), audit.training_patients, request.gpu_gib, request.asked
        )
        config, reason = choice.config, choice.reason
    sized = with_length(with_warps(config, audit.training_patients), audit, request)
    notes = [f"{reason}.", f"The network has {count_weights(sized.config) / 1e6:.3g} M weights."]
    if audit.survey.errors:
        notes.append("It leaves out the cases with errors.")
    return replace(sized, notes=[*notes, *sized.notes])
