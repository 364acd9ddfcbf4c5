"""Collect a stalled rank's stacks and memory figures, from outside it."""

import os
import signal
import time
from contextlib import suppress

import psutil

from unet3d.runtime.memory import GIB, available_memory
from unet3d.runtime.nvidia import nvidia_smi
from unet3d.runtime.watchdog.board import wait_for

# faulthandler answers it in C, without the GIL.
DUMP_SIGNAL = signal.SIGUSR2


def helpers_of(rank: psutil.Process) -> list[psutil.Process]:
    """The rank's child processes, but for the guard."""
    try:
        return [each for each in rank.children(recursive=True) if each.pid != os.getpid()]
    except psutil.Error:
        return []


def _stack(process: psutil.Process, descriptor: int) -> str:
    start = os.fstat(descriptor).st_size
    with suppress(psutil.Error):
        was_stopped = process.status() == psutil.STATUS_STOPPED
        process.send_signal(DUMP_SIGNAL)
        if was_stopped:  # It has to run for a moment to write its stack.
            process.resume()
        wait_for(lambda: os.fstat(descriptor).st_size > start, seconds=1)
        if was_stopped:
            process.suspend()
        time.sleep(0.1)
    text = os.pread(descriptor, 1 << 16, start).decode(errors="replace")
    return text or "No stack: the process is blocked in the kernel or a driver.\n"


def stacks(rank: psutil.Process, descriptor: int) -> str:
    """Forked data workers share the rank's handler, and so its dump file."""
    helpers = [
        f"Helper process {each.pid}:\n{_stack(each, descriptor)}" for each in helpers_of(rank)[:4]
    ]
    return "".join([_stack(rank, descriptor), *helpers])


def memory(rank: psutil.Process) -> str:
    lines = [f"Host memory: {available_memory() / GIB:.1f} GiB available"]
    with suppress(psutil.Error):
        lines[0] += f", {rank.memory_info().rss / GIB:.1f} GiB held by this rank"
    query = "--query-gpu=index,name,memory.used,memory.total,utilization.gpu"
    cards = nvidia_smi(query, "--format=csv,noheader", timeout=3)
    if cards is None:
        lines.append("GPU memory: nvidia-smi is absent or gave no answer")
    return "\n".join(lines + [f"GPU {card}" for card in (cards or "").splitlines()])


def dump_flight_recorder(rank: int) -> None:
    """Ask NCCL's monitor thread, if there is one, to write out its recent collectives."""
    if prefix := os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"):
        with suppress(OSError):
            pipe = os.open(f"{prefix}{rank}.pipe", os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b"1\n")
            os.close(pipe)
