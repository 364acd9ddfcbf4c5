"""Run a sweep's jobs in turn. Each has a process of its own, so its failure ends no other."""

import multiprocessing
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from unet3d.config.schema import Config
from unet3d.config.sweeps import SweepJob
from unet3d.runtime.console import aligned, no_progress, say
from unet3d.runtime.errors import ExitStatus
from unet3d.runtime.folders import default_run_dir
from unet3d.runtime.group import Group
from unet3d.runtime.placement import Placement
from unet3d.runtime.signals import StopSignals, die_with_parent

_PATIENCE = 2400  # Seconds. Longer than a job's collectives wait for a rank that is gone.


def _run_job(
    train: Callable[[Config], object], config: Config, group: Group, signals: StopSignals
) -> int:
    def child() -> None:
        die_with_parent()
        # The ranks meet at the store that the sweep already has.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        train(config)

    # Rank 0 may host the store in a thread. It forks before any other job connects, or its child
    # could inherit a lock that the thread holds while it accepts that connection.
    process = multiprocessing.get_context("fork").Process(target=child)
    if group.placement.is_main:
        process.start()
    group.gather(None, _PATIENCE)
    if not group.placement.is_main:
        process.start()
    while process.exitcode is None:
        if process.pid and (number := signals.received()):
            os.kill(process.pid, number)  # Again and again, since it may not be listening yet.
        process.join(0.5)
    return process.exitcode


class Sequencer:
    """Runs jobs one after another on every rank, and agrees on how each one ended."""

    def __init__(self, first: Config, train: Callable[[Config], object]) -> None:
        self.group = Group(Placement.from_environment(), first.watchdog.join_timeout)
        folder = Path(first.run.dir or default_run_dir()).expanduser()
        self.folder: str = self.group.gather(str(folder), _PATIENCE)[0]
        self._train, self._signals = train, StopSignals(no_progress)

    def run(self, config: Config) -> tuple[int, bool]:
        """Return the job's exit status, and whether any rank has been asked to stop."""
        own = _run_job(self._train, config, self.group, self._signals)
        outcomes = self.group.gather([own, self._signals.received()], _PATIENCE)
        statuses, signals = zip(*outcomes, strict=True)
        if ExitStatus.PREEMPTED in statuses:
            return ExitStatus.PREEMPTED, True
        return next(filter(None, statuses), 0), any(signals)


def _in_words(status: int) -> str:
    if status not in set(ExitStatus):
        return f"killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return ExitStatus(status).name.lower().replace("_", " ")


def _summary(folder: str, jobs: Sequence[SweepJob], statuses: Sequence[int]) -> str:
    words = [*map(_in_words, statuses), *["not started"] * (len(jobs) - len(statuses))]
    lines = [
        f"Sweep in {folder}:",
        *aligned([*zip((f"  {j.name}" for j in jobs), words, strict=True)]),
    ]
    if set(words) != {"done"}:
        lines.append(f"The same command, with run.dir={shlex.quote(folder)}, resumes it.")
    done = [
        str(Path(folder, j.name)) for j, word in zip(jobs, words, strict=True) if word == "done"
    ]
    if len(done) > 1:
        runs = f"{shlex.quote(folder)}/*/" if len(done) == len(jobs) else shlex.join(done)
        lines.append(f"Compare them: unet3d evaluate {runs}")
    return "\n".join(lines)


def run_sweep(jobs: Sequence[SweepJob], train: Callable[[Config], object]) -> int:
    """Return the status of a stop that was asked for, or else of the first job that failed."""
    sequencer, statuses, is_stopped = Sequencer(jobs[0].config, train), list[int](), False
    placement, folder = sequencer.group.placement, sequencer.folder
    for number, job in enumerate(jobs, start=1):
        if placement.is_main:
            say(f"Job {number} of {len(jobs)}: {job.name}")
        status, is_asked_to_stop = sequencer.run(job.under(folder))
        statuses.append(status)
        if status == ExitStatus.PREEMPTED or (is_asked_to_stop and number < len(jobs)):
            is_stopped = True
            break
    if placement.is_main:
        say(_summary(folder, jobs, statuses))
    failure = next(filter(None, statuses), 0)
    return ExitStatus.PREEMPTED if is_stopped else failure if failure >= 0 else ExitStatus.CRASHED
