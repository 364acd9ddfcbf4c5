"""Time the parts of a run on this machine, by running the trainer's own code for some seconds."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator

from unet3d.checks.audit.length import Costs
from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.checks.planner.plan import Planner
from unet3d.config import build
from unet3d.config.build import Blueprint
from unet3d.data.cohort.cases import Cohort
from unet3d.data.stream import loader
from unet3d.data.stream.examples import ExampleStream
from unet3d.evaluation.scans import Scan
from unet3d.jobs.train import capacity
from unet3d.runtime.console import no_progress, progress_bar
from unet3d.runtime.devices import autocast, capability_of, choose_device, choose_precision
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.training.checkpointer import Checkpointer
from unet3d.training.optimizers import OptimizerSettings, make_optimizer
from unet3d.training.state import TrainState, total_loss
from unet3d.training.state_dict import export_tensors
from unet3d.training.step import train_step
from unet3d.training.validation import Validator

IMPORT_SECONDS = 10  # About what a launcher and Python take before any of the job's own work.
_WARM_STEPS = 2
_FEWEST_STEPS = 3
_SAMPLING_STEPS = 2
_LARGEST_SAVED = 10_000_000  # Parameters. A larger checkpoint is estimated, and not written.
_CHECKPOINT_SECONDS_A_PARAMETER = 24 / 200e6  # Its bytes and its export's, at a slow disk's speed.


def checkpoint_estimate(parameters: int) -> float:
    return parameters * _CHECKPOINT_SECONDS_A_PARAMETER


def _seconds(work: Callable[[], object]) -> float:
    """Each piece of work here ends by reading a result, and so waits for the card."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _time_steps(step: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    total = round(seconds)
    with progress_bar("Timing steps", total, "s") as bar:
        while len(times) < _FEWEST_STEPS or sum(times) < seconds:
            times.append(_seconds(step))
            bar.update(min(int(sum(times)), total) - int(bar.n))
    return sum(times) / len(times)


def _time_checkpoint(state: TrainState, group: Group) -> float:
    if (parameters := state.ema.num_parameters()) > _LARGEST_SAVED:
        return checkpoint_estimate(parameters)
    with tempfile.TemporaryDirectory() as folder:
        tensors = export_tensors(state, group.gather, keep=True)
        return _seconds(lambda: Checkpointer(Path(folder), 1, Heartbeat()).save(state, tensors))


def _time_scoring(blueprint: Blueprint, cohort: Cohort, state: TrainState) -> tuple[float, float]:
    """The time for one sample, and the time that only the first validation takes."""
    if (scorecard := build.scorecard(blueprint, cohort)) is None:
        return 0.0, 0.0
    cases = [cohort.training[at % len(cohort.training)] for at in range(scorecard.samples)]
    scans = [Scan.cached(case, state.export.scale) for case in cases]
    first, later = (_seconds(lambda: scorecard(scans, [], no_progress)) for _ in range(2))
    return later / scorecard.samples, max(first - later, 0.0)


def _time_validation(
    blueprint: Blueprint, state: TrainState, stream: ExampleStream, precision: str, group: Group
) -> tuple[float, float]:
    """The time for one held-out case, and for one step of sampling."""
    validator = Validator(
        state=state,
        cases=stream.cases[:1],
        stream=stream,
        seed=blueprint.config.seed,
        precision=precision,
        preview_count=1,
        preview_steps=1,
        scorecard=None,
        meter=blueprint.error_meter(state.task),
        group=group,
        heartbeat=Heartbeat(),
    )
    validator.validate()  # The first of each also prepares its convolutions.
    validator.samples(stream.cases[:1], "preview")
    longer = replace(validator, preview_steps=_SAMPLING_STEPS)
    sampling = _seconds(lambda: longer.samples(stream.cases[:1], "preview"))
    return _seconds(validator.validate), sampling / _SAMPLING_STEPS


def timed_costs(blueprint: Blueprint, cohort: Cohort, seconds: float) -> Costs:
    """In one process. Steps are taken for about `seconds`, and nothing of them is kept."""
    began, config, placement = time.perf_counter(), blueprint.config, Placement()
    group, heartbeat = Group(placement, config.watchdog.join_timeout), Heartbeat()
    device = choose_device(config.hardware.device, placement)
    precision = choose_precision(config.hardware.precision, [capability_of(device)])
    blueprint.cohort = cohort
    network = blueprint.network()
    require_convolutions(device, precision, network)
    planner = Planner(capacity.measure_target(device, group, None), blueprint)
    capacity.require_fit(config, network.num_parameters(), planner)

    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
    state = build.train_state(blueprint, network, precision, accelerator)
    stream = build.stream(blueprint, cohort)
    rate = build.learning_rate(config.train, state.progress, len(cohort.training), 1)
    settings = build.step_settings(config, rate, precision, placement, heartbeat)
    workers, _ = loader.choose_workers(
        config.hardware.workers, device.type == "cuda", build.worker_limits(config, stream, 1)
    )
    batches = loader.batches(
        stream, 0, config.train.batch_size, placement, workers, device.type == "cuda", heartbeat
    )
    with closing(batches):
        for _ in range(_WARM_STEPS):
            train_step(state, batches, settings)
        start = IMPORT_SECONDS + time.perf_counter() - began
        step = _time_steps(lambda: train_step(state, batches, settings), seconds)
    with torch.no_grad():
        case, sampling_step = _time_validation(blueprint, state, stream, precision, group)
    scoring, scoring_setup = _time_scoring(blueprint, cohort, state)
    checkpoint = _time_checkpoint(state, group)
    return Costs(step, case, sampling_step, scoring, scoring_setup, checkpoint, start)


def timed_stage_step(blueprint: Blueprint, cohort: Cohort, seconds: float) -> float:
    """Time one step of a cascade's stage. The coarser model, which it lacks, takes no part."""
    config = blueprint.config
    device = choose_device(config.hardware.device, Placement())
    precision = choose_precision(config.hardware.precision, [capability_of(device)])
    blueprint.cohort = cohort
    network = blueprint.network().to(device)
    task, stream, train = blueprint.task(network), build.stream(blueprint, cohort), config.train
    settings = OptimizerSettings(train.optimizer, train.lr, (0.9, 0.99), train.weight_decay)
    optimizer = make_optimizer(settings, dict(network.named_parameters()))
    generators = [torch.Generator(device) for _ in range(train.batch_size)]

    def step() -> float:
        with autocast(device, precision):
            batch = stream[range(train.batch_size)].to(device)
            loss = total_loss(task, network, batch, generators).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for _ in range(_WARM_STEPS):
        step()
    return _time_steps(step, seconds)
