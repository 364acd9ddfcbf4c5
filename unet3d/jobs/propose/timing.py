"""Time the parts of a run on this machine, by running the trainer's own code for some seconds."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator

from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.checks.planner.plan import Planner
from unet3d.config import build
from unet3d.config.build import Blueprint
from unet3d.data.stream import loader
from unet3d.data.stream.examples import ExampleStream
from unet3d.evaluation.scans import Scan
from unet3d.jobs.propose.length import IMPORT_SECONDS, Costs, checkpoint_estimate
from unet3d.jobs.train import capacity
from unet3d.runtime.console import no_progress, progress_bar
from unet3d.runtime.devices import capability_of, choose_device, choose_precision
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.training.checkpointer import Checkpointer
from unet3d.training.state import TrainState
from unet3d.training.state_dict import export_tensors
from unet3d.training.step import train_step
from unet3d.training.validation import Validator

_WARM_STEPS = 2
_FEWEST_STEPS = 3
_SAMPLING_STEPS = 2
_LARGEST_SAVED = 10_000_000  # Parameters. A larger checkpoint is estimated, and not written.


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


def _time_scoring(blueprint: Blueprint, state: TrainState) -> tuple[float, float]:
    """The time for one sample, and the time that only the first validation takes."""
    if (scorecard := build.scorecard(blueprint)) is None:
        return 0.0, 0.0
    training = blueprint.cases.training
    cases = [training[at % len(training)] for at in range(scorecard.samples)]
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


def _case_count(blueprint: Blueprint) -> int:
    return len(blueprint.cases.training) + len(blueprint.cases.validation)


class Trial:
    """Takes training steps for about `seconds` in one process, and keeps nothing of them."""

    def __init__(self, blueprint: Blueprint, seconds: float) -> None:
        began, config, placement = time.perf_counter(), blueprint.config, Placement()
        group, heartbeat = Group(placement, config.watchdog.join_timeout), Heartbeat()
        device = choose_device(config.hardware.device, placement)
        precision = choose_precision(config.hardware.precision, [capability_of(device)])
        network = blueprint.network()
        require_convolutions(device, precision, network)
        planner = Planner(capacity.measure_target(device, group, None), blueprint)
        capacity.require_fit(config, network.num_parameters(), planner)

        fit_began, whole = time.perf_counter(), blueprint
        with tempfile.TemporaryDirectory() as folder:
            blueprint = whole.rehearsal().fit(Path(folder), device, group, heartbeat)
        self._cohort_ratio = _case_count(whole) / _case_count(blueprint)
        rest_of_fit = (self._cohort_ratio - 1) * (time.perf_counter() - fit_began)
        accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
        state = build.train_state(blueprint, network, precision, accelerator)
        stream, cases = build.stream(blueprint), len(blueprint.cases.training)
        rate = build.learning_rate(config.train, state.progress, cases, 1)
        settings = build.step_settings(config, rate, precision, placement, heartbeat)
        on_a_card, limits = device.type == "cuda", build.worker_limits(config, stream, 1)
        workers, _ = loader.choose_workers(config.hardware.workers, on_a_card, limits)
        batches = loader.batches(
            stream, 0, config.train.batch_size, placement, workers, on_a_card, heartbeat
        )
        with closing(batches):
            for _ in range(_WARM_STEPS):
                train_step(state, batches, settings)
            self.start = IMPORT_SECONDS + time.perf_counter() - began + rest_of_fit
            self.step = _time_steps(lambda: train_step(state, batches, settings), seconds)
        self._blueprint, self._state, self._stream = blueprint, state, stream
        self._precision, self._group = precision, group

    def costs(self) -> Costs:
        """Time the rest of a run's work too."""
        blueprint, state, group = self._blueprint, self._state, self._group
        with torch.no_grad():
            case, sampling = _time_validation(
                blueprint, state, self._stream, self._precision, group
            )
        scoring, scoring_setup = _time_scoring(blueprint, state)
        scoring_setup *= self._cohort_ratio
        checkpoint = _time_checkpoint(state, group)
        return Costs(self.step, case, sampling, scoring, scoring_setup, checkpoint, self.start)
