"""The training loop."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from unet3d.data.stream.examples import ExampleStream
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.structs import Batch
from unet3d.training.checkpointer import Checkpointer
from unet3d.training.early_stopping import Ending, Reason
from unet3d.training.guide import guide_step, keep_as_guide
from unet3d.training.interruptions import Stopping, suspects
from unet3d.training.metrics import MetricsLogger
from unet3d.training.state import StepSettings, TrainState
from unet3d.training.state_dict import export_tensors
from unet3d.training.step import train_step
from unet3d.training.step_result import OUT_OF_TIME
from unet3d.training.validation import Validator


@dataclass(frozen=True)
class Intervals:
    """How often each periodic task runs, in steps. 0 means never.

    A task that has an interval also runs at the last step.
    """

    steps: int
    checkpoint_every: int
    validate_every: int
    preview_every: int
    keeps_guide: bool


@dataclass(frozen=True)
class Job:
    state: TrainState
    stream: ExampleStream
    batches: Iterator[Batch]
    settings: StepSettings
    validator: Validator
    checkpointer: Checkpointer
    logger: MetricsLogger | None  # Only rank 0 has one.
    stopping: Stopping
    ending: Ending
    intervals: Intervals
    group: Group
    heartbeat: Heartbeat


def train(job: Job) -> Reason | None:
    """Train up to the last step, and validate, save and sample previews when they are due.

    Return the reason, if the run ends earlier.

    All ranks must run the same collective operations. A branch that holds one therefore depends
    only on the step and on values that are the same on every rank.
    """
    progress = job.state.progress
    intervals = job.intervals
    logger = job.logger
    checkpoint_pending = False
    reason = job.ending.on_resuming(progress)
    while progress.step < intervals.steps and not reason:
        began = time.perf_counter()
        result = train_step(job.state, job.batches, job.settings, job.stopping.code)
        seconds = time.perf_counter() - began
        step = progress.step
        is_out_of_time = OUT_OF_TIME in result.stop_codes and result.finite
        is_last = step == intervals.steps or is_out_of_time

        validation = _validate(job) if is_due(intervals.validate_every, step, is_last) else {}
        if intervals.keeps_guide and step == guide_step(intervals.steps):
            job.heartbeat.beat("checkpoint", "keeping the guide")
            keep_as_guide(job.state)
        job.heartbeat.beat("log")
        if logger:
            logger.log(result, seconds, validation, suspects(result, job.stream, progress))
        job.stopping.check_divergence(result, job.stream, job.state, intervals.steps)

        if is_due(intervals.checkpoint_every, step, is_last):
            checkpoint_pending = True
        if not result.finite and not is_last:
            continue  # These weights may be the cause, so they must not replace a good checkpoint.
        job.stopping.announce(result, step)
        is_best = progress.note_validation(validation)
        reason = job.ending.by_validation(progress) or (Reason.TIME if is_out_of_time else None)
        if checkpoint_pending or is_best or reason or result.is_interrupted:
            progress.seconds = job.ending.clock.spent(is_out_of_time)
            with _activity(job, "Saving"):
                _checkpoint(job)
            checkpoint_pending = False
        if result.is_interrupted and step < intervals.steps:
            raise job.stopping.error(result, step)

        if is_due(intervals.preview_every, step, is_last or bool(reason)):
            with _activity(job, "Sampling previews"):
                pictures = job.validator.preview()
            job.heartbeat.beat("log")
            if logger:
                logger.log_preview(*pictures)
    return reason if progress.step < intervals.steps else None


def is_due(every: int, step: int, is_last: bool) -> bool:
    return every > 0 and (step % every == 0 or is_last)


def _validate(job: Job) -> dict[str, float]:
    began = time.perf_counter()
    with _activity(job, "Validating"):
        validation = job.validator.validate()
    job.ending.clock.reserve = time.perf_counter() - began
    return validation


def _activity(job: Job, name: str) -> AbstractContextManager[None]:
    return job.logger.activity(name) if job.logger else nullcontext()


def _checkpoint(job: Job) -> None:
    job.heartbeat.beat("checkpoint")
    if job.logger:
        job.logger.sync()
    is_main = job.group.placement.is_main
    groups = export_tensors(job.state, job.group.gather, keep=is_main)

    def save() -> None:
        try:
            if is_main:
                job.checkpointer.save(job.state, groups)
        finally:
            # Sharded ranks must all join every gather, even if the disk is full. A deque of
            # length 0 runs the generator to its end without holding any tensors.
            deque(groups, maxlen=0)

    job.group.together(save)
