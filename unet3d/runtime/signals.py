"""Signals that ask a job to stop, and a way for helper processes to die with their parent."""

import ctypes
import os
import re
import signal
import sys
from collections.abc import Callable

import psutil

from unet3d.runtime.placement import under_elastic_launcher

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


def accelerate_command() -> str | None:
    """The parent process's command line, if that is `accelerate launch`."""
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    is_launcher = re.search(r"accelerate\S*[ .-]launch( |$)", " ".join(words[:4]))
    return " ".join(words) if is_launcher else None


class StopSignals:
    """Until `defer` is called, a signal calls `stop_now`. After it, a signal only sets a flag."""

    def __init__(self, stop_now: Callable[[signal.Signals], object]) -> None:
        self._stop_now: Callable[[signal.Signals], object] | None = stop_now
        self._received = 0
        self._launcher = os.getppid() if under_elastic_launcher() else None
        for number in STOP_SIGNALS:
            # Under nohup, a hang-up is no request to stop.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        self._received = self._received or number
        if self._stop_now is not None:
            self._stop_now(signal.Signals(number))

    def defer(self) -> None:
        self._stop_now = None

    def received(self) -> int:
        """The signal's number, or 0. A launcher that died without passing one on is a hang-up."""
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._received or (signal.SIGHUP if orphaned else 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def ignore_stop_signals() -> None:
    """Ignore stop signals in a helper. Launchers signal the whole group, but the rank decides."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
