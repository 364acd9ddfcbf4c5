"""Let a one-process job finish its save under `accelerate launch`.

With one process, that launcher kills all its descendants 5 s after SIGTERM or Ctrl-C, which is less
than a large checkpoint takes. So the job moves out of the launcher's tree. A stand-in stays behind,
passes signals on and returns the job's status, by way of a keeper that is the job's new parent.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from unet3d.runtime.signals import STOP_SIGNALS, die_with_parent

_POLL_SECONDS = 0.1


def _stand_in(line: socket.socket) -> NoReturn:
    def pass_on(number: int, _frame: object = None) -> None:
        with suppress(OSError):
            line.send(bytes([number]))

    launcher = os.getppid()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while not select.select([line], [], [], _POLL_SECONDS)[0]:
        if os.getppid() != launcher:
            os._exit(1)  # Which the keeper passes on as SIGTERM.
    status = b""
    with suppress(OSError):
        status = line.recv(1)
    os._exit(status[0] if status else 1)


def _keep(job: int, line: socket.socket) -> NoReturn:
    lines = [line]
    while not (ended := os.waitpid(job, os.WNOHANG))[0]:
        if select.select(lines, [], [], _POLL_SECONDS)[0]:
            if not (number := line.recv(1)):
                lines = []  # The stand-in is gone, and the launcher with it.
            os.kill(job, number[0] if number else signal.SIGTERM)
    status = os.waitstatus_to_exitcode(ended[1])
    with suppress(OSError):
        line.send(bytes([status if status >= 0 else 128 - status]))
        line.recv(64)  # Closing with unread signals would discard the status.
    os._exit(0)


def leave_launchers_tree() -> None:
    """Returns in the job alone. Call it before any thread starts."""
    near, far = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if child := os.fork():
        far.close()
        os.waitpid(child, 0)
        _stand_in(near)
    near.close()
    if os.fork():
        os._exit(0)  # Which orphans the keeper.
    if job := os.fork():
        _keep(job, far)
    far.close()
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
