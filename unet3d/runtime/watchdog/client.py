"""A rank's side of the watchdog: start the guard, and end the process in good order."""

import ctypes
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from unet3d.runtime.console import say
from unet3d.runtime.errors import ExitStatus, JobError, PreemptedError
from unet3d.runtime.heartbeat import Heartbeat, HeartbeatReader
from unet3d.runtime.placement import Placement
from unet3d.runtime.processes import module_command
from unet3d.runtime.signals import STOP_SIGNALS, StopSignals
from unet3d.runtime.watchdog.board import Board, Cause, wait_for
from unet3d.runtime.watchdog.evidence import DUMP_SIGNAL
from unet3d.runtime.watchdog.guard import FROZEN_SECONDS
from unet3d.runtime.watchdog.outcome import describe, is_lost_peer, record_status, tell_launcher
from unet3d.runtime.watchdog.report import describe_activity


def exit_on_quit() -> None:
    """Make SIGQUIT end this process with the stall status, even while the GIL is held.

    The handler is C's `_exit` itself, so the exit status is the signal's number.
    """
    assert int(signal.SIGQUIT) == int(ExitStatus.STALLED)
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGQUIT, libc._exit)


def _flight_recorder_settings(run_dir: Path, board: Path) -> dict[str, str]:
    settings = {
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": str(run_dir / "flight-recorder-rank-"),
    }
    # NCCL refuses to start if it cannot make its pipe, and not every file system has pipes.
    with suppress(OSError):
        os.mkfifo(trial := board / f"trial-{os.getpid()}.pipe")
        trial.unlink()
        settings["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = str(board / "dump-")
    return {name: os.environ.get(name, value) for name, value in settings.items()}


class Watchdog:
    """Create it before anything that can hang, imports included, then use `run` or `watching`."""

    def __init__(self, enabled: bool, timeout: float | None) -> None:
        self.placement = Placement.from_environment()
        self.heartbeat = Heartbeat(timeout)
        self.memory_advice: Callable[[], str] = lambda: "See `unet3d plan` for what fits."
        self._board: Board | None = None
        self._run_dir: Path | None = None
        self._guard = self._start_guard(timeout or FROZEN_SECONDS) if enabled else None

    def _start_guard(self, frozen_seconds: float) -> subprocess.Popen[bytes]:
        self._dumps = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        faulthandler.register(DUMP_SIGNAL, self._dumps, all_threads=True)
        faulthandler.enable(2)
        exit_on_quit()
        files = {"beats": self.heartbeat.file.fileno(), "dumps": self._dumps.fileno()}
        settings = {"pid": os.getpid(), "frozen_seconds": frozen_seconds, **files}
        # The guard inherits the mask, which shields it until it has set its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            command = module_command("unet3d.runtime.watchdog.guard", json.dumps(settings))
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=list(files.values()), bufsize=0
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _tell_guard(self, message: object) -> None:
        if self._guard is not None and self._guard.stdin is not None:
            with suppress(OSError):
                self._guard.stdin.write(json.dumps(message).encode() + b"\n")

    def attach(self, run_dir: Path | None, board: Path) -> None:
        """From here on, this rank and its guard can talk to the others. A run gets reports."""
        self._run_dir, self._board = run_dir, Board(board)
        environment = _flight_recorder_settings(run_dir, board) if run_dir else {}
        os.environ.update(environment)
        self._tell_guard(
            {"run_dir": run_dir and str(run_dir), "board": str(board), "environment": environment}
        )
        if self.placement.is_main:
            record_status(run_dir, None)

    def detach(self) -> None:
        """Stop writing to the job's folder, which is about to be removed after a refusal."""
        self._run_dir = self._board = None

    def note_stopping(self, message: str) -> None:
        """So that the status is true even if the process is killed while it saves."""
        if self.placement.is_main:
            record_status(self._run_dir, ExitStatus.PREEMPTED, message)
            say(message)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch work that has nothing to save. Signals and errors take their usual course."""
        try:
            yield
        except BaseException as error:
            if self._board is not None and not getattr(error, "is_on_every_rank", False):
                status, message = describe(error, self.placement.rank, "", lambda: "")
                cause = Cause(status, message, self.placement.rank)
                self._board.claim(cause)  # The other ranks' guards then end their wait.
            raise
        finally:
            self._dismiss_guard()

    def run(self, work: Callable[[], object]) -> NoReturn:
        """Run training, then end the process with the status of the job's first failure."""
        self.signals = StopSignals(self._stop_before_training)
        try:
            work()
        except BaseException as error:
            self._fail(error)
        if self.placement.is_main:
            record_status(self._run_dir, ExitStatus.DONE)
        self._exit(ExitStatus.DONE)

    def _stop_before_training(self, received: signal.Signals) -> NoReturn:
        self._fail(PreemptedError(f"Stopped by {received.name} before a step; nothing is lost."))

    def _fail(self, error: BaseException) -> NoReturn:
        self.signals.defer()
        rank, board = self.placement.rank, self._board
        beat = HeartbeatReader(self.heartbeat.file.fileno()).read()
        where = describe_activity(beat.phase, beat.step, beat.detail) if beat else ""
        self.heartbeat.beat("load")  # Working out advice takes a while, and is no stall.
        own = cause = Cause(*describe(error, rank, where, self.memory_advice), rank)
        expected = isinstance(error, JobError)
        if board is not None:
            # Let a rank that failed first speak first, and rank 0 for what all ranks agreed on.
            patience = (1 if rank else 0) if expected else (3 if is_lost_peer(error) else 0)
            cause = wait_for(board.cause, patience) or board.claim(own)
        if cause.pending and self._guard is not None:
            time.sleep(30)  # The guard is writing the stall report, and then ends this process.
        tell_launcher(cause.message, first=cause is own)
        # Without a board, ranks that agreed on an error would each print it.
        repeats = board is None and expected and self.placement.local_rank > 0
        if cause is own and not (repeats and "TORCHELASTIC_ERROR_FILE" in os.environ):
            record_status(self._run_dir, cause.status, cause.message)
            say(cause.message)
        self._exit(cause.status)

    def _dismiss_guard(self) -> None:
        self._tell_guard(None)
        if self._guard is not None:
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(2)
            self._guard.kill()

    def _exit(self, status: int) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, RuntimeError):
                stream.flush()
        self._dismiss_guard()
        os._exit(status)  # An interpreter's own shutdown can hang on a broken process group.
