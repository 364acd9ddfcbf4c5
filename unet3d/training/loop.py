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
from unet3d.training.guide import guide_step, keep_as_guide
from unet3d.training.metrics import MetricsLogger
from unet3d.training.state import StepSettings, TrainState
from unet3d.training.step import train_step
from unet3d.training.stopping import Stopping, suspects
from unet3d.training.tensors import export_tensors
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

    def is_due(self, every: int, step: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.steps)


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
    intervals: Intervals
    group: Group
    heartbeat: Heartbeat


def train(job: Job) -> None:
    """Train up to the last step, and validate, save and sample previews when they are due.

    All ranks must run the same collective operations. A branch that holds one therefore depends
    only on the step and on values that are the same on every rank.
    """
    progress = job.state.progress
    intervals = job.intervals
    logger = job.logger
    checkpoint_pending = False
    while progress.step < intervals.steps:
        began = time.perf_counter()
        result = train_step(job.state, job.batches, job.settings, job.stopping.code)
        seconds = time.perf_counter() - began
        step = progress.step

        validation = {}
        if intervals.is_due(intervals.validate_every, step):
            with _activity(job, "Validating"):
                validation = job.validator.validate()
        if intervals.keeps_guide and step == guide_step(intervals.steps):
            job.heartbeat.beat("checkpoint", "keeping the guide")
            keep_as_guide(job.state)
        job.heartbeat.beat("log")
        if logger:
            logger.log(result, seconds, validation, suspects(result, job.stream, progress))
        job.stopping.check_divergence(result, job.stream, job.state, intervals.steps)

        if intervals.is_due(intervals.checkpoint_every, step):
            checkpoint_pending = True
        if not result.finite and step < intervals.steps:
            continue  # These weights may be the cause, so they must not replace a good checkpoint.
        job.stopping.announce(result, step)
        is_best = progress.note_validation(validation)
        if checkpoint_pending or is_best or any(result.stop_codes):
            with _activity(job, "Saving"):
                _checkpoint(job)
            checkpoint_pending = False
        if any(result.stop_codes) and step < intervals.steps:
            raise job.stopping.error(result, step)

        if intervals.is_due(intervals.preview_every, step):
            with _activity(job, "Sampling previews"):
                pictures = job.validator.preview()
            job.heartbeat.beat("log")
            if logger:
                logger.log_preview(*pictures)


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
