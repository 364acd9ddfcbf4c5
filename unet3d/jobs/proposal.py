"""From an audit to an experiment file: its strategy, its hardware settings and its length."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from unet3d.checks.audit.experiment import experiment_yaml
from unet3d.checks.audit.length import Costs, counted_costs, fit_length
from unet3d.checks.audit.result import Audit
from unet3d.checks.audit.strategies import Choice, choose_strategy
from unet3d.checks.doctor.convolutions import check_convolutions
from unet3d.checks.planner.job import JobPlan
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.targets import Target
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.config.schema import PAIRED, Config, DataConfig, TrainConfig
from unet3d.data.cohort.cases import Cohort
from unet3d.jobs.cohort import described
from unet3d.jobs.train.timing import IMPORT_SECONDS, checkpoint_estimate, timed_costs
from unet3d.runtime.devices import cpu_has_bf16
from unet3d.runtime.errors import InputError
from unet3d.runtime.memory import GIB
from unet3d.runtime.plugins import TARGET

_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.025, 30.0
_SHORT = 0.25  # Of the recipe's own length.


@dataclass(frozen=True)
class Request:
    overrides: Sequence[str]
    config_dir: Path | None
    card: Target | None  # None is this machine's CPU.
    is_here: bool  # Whether the run will be on this machine, so that its steps can be timed.
    seconds: float | None
    most_epochs: int | None = None  # With few scans, the run then takes less than `seconds`.


@dataclass(frozen=True)
class Proposal:
    text: str
    overrides: list[str]  # Those of the audit that the training command must repeat.
    notes: list[str]
    needs_autoencoder: bool
    seconds: float | None  # What the run is sized for.


def on_this_cpu(config: Config) -> Config:
    hardware = replace(config.hardware, threads=torch.get_num_threads())
    if cpu_has_bf16():
        network = build.blueprint(config).network()
        if check_convolutions(torch.device("cpu"), "bf16", network) is None:
            hardware = replace(hardware, precision="bf16")
    return replace(config, hardware=hardware)


def _needs_autoencoder(config: Config) -> bool:
    return config.space.name == "latent" and config.space.autoencoder is None


def planned_costs(config: Config, card: Target) -> Costs:
    job = JobPlan(config, Planner(card))
    # An autoencoder that is still to be trained takes as many steps, out of the same time.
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
    return replace(costs, step=sum(seconds), checkpoint=checkpoint, start=IMPORT_SECONDS)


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


def _useful_seconds(config: Config, costs: Costs, audit: Audit, request: Request) -> float | None:
    """Cut the time to that of `most_epochs`, but not below the recipe's own number of steps."""
    if request.seconds is None or request.most_epochs is None:
        return request.seconds
    train, scans = config.train, list(audit.sides.values()).count("training")
    steps = request.most_epochs * scans / (train.batch_size * train.accumulation)
    return min(request.seconds, costs.start + max(steps, train.steps) * costs.step)


def length_notes(
    train: TrainConfig, recipe: TrainConfig, seconds: float, costs: Costs, method: str
) -> list[str]:
    """Say how the number of steps was found, and then warn if they are too few."""
    notes = [
        f"{train.steps:,} steps fill {seconds / 60:,.4g} minutes, at "
        f"{costs.step:.2g} s a step {method}."
    ]
    if train.steps < _SHORT * recipe.steps:
        notes.append(
            f"The recipe is made for {recipe.steps:,} steps, so expect poor samples. "
            "Give it more time, or a smaller data.shape."
        )
    return notes


def as_trained(text: str, overrides: Sequence[str], config_dir: Path | None) -> Config:
    """The config that training will compose from this experiment file."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "proposed.yaml")
        file.write_text(text, encoding="utf-8")
        return load_config([f"experiment={file}", *overrides], config_dir)


def _strategy(audit: Audit, given: Config, gpu_gib: float | None) -> Choice:
    data = replace(audit.data, on_error="skip") if audit.survey.errors else audit.data
    choice = choose_strategy(data, grid_spacing(audit), len(audit.survey.cached), gpu_gib)
    if not given.train.init_from:
        return choice
    source = Path(given.train.init_from).expanduser().absolute()
    train = replace(choice.config.train, init_from=str(source))
    config = replace(choice.config, data=data, space=given.space, model=given.model, train=train)
    return Choice(choice.experiment, config, f"{given.space.name} space: as in train.init_from")


def propose_experiment(
    audit: Audit, given: Config, request: Request, written_data: DataConfig | None = None
) -> Proposal:
    """`given` is the config that the audit's own overrides make.

    For a cascade's base model, the file gets the final grid, which is that of `written_data`.
    """
    gpu_gib = None if request.card is None else request.card.memory / GIB
    choice = _strategy(audit, given, gpu_gib)
    if request.card is None:
        choice = replace(choice, config=on_this_cpu(choice.config))
    paired = given if given.condition.class_name in PAIRED else None
    repeated = [] if paired else ["condition"]  # A condition on pairs is written into the file.
    if given.train.init_from:
        repeated.append(f"model.{TARGET}")
    overrides = [each for each in request.overrides if each.lstrip("+").startswith(tuple(repeated))]

    config = as_trained(experiment_yaml(choice, gpu_gib, paired), overrides, request.config_dir)
    costs, method = costs_of(config, audit, request)
    held_out = list(audit.sides.values()).count("validation")
    seconds = _useful_seconds(config, costs, audit, request)
    train = fit_length(config, costs, held_out, seconds)
    choice = replace(choice, config=replace(choice.config, train=train))

    notes, timing = [f"{choice.reason}."], ""
    if audit.survey.errors:
        notes.append("It leaves out the cases with errors.")
    if seconds is not None:
        timing, *warnings = length_notes(train, config.train, seconds, costs, method)
        notes += [timing, *warnings]
    if written_data:
        grid = {key: getattr(written_data, key) for key in ("shape", "spacing", "pooling")}
        choice = replace(
            choice, config=replace(choice.config, data=replace(choice.config.data, **grid))
        )
    text = experiment_yaml(choice, gpu_gib, paired, timing)
    return Proposal(text, overrides, notes, _needs_autoencoder(config), seconds)
