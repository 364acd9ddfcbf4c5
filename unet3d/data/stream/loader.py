"""Batches for one rank, fetched ahead by as many workers as the machine can afford."""

import shutil
from collections.abc import Generator

from torch.utils.data import DataLoader

from unet3d.data.stream.examples import ExampleStream, rank_positions
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.memory import available_cores, available_memory
from unet3d.runtime.placement import Placement
from unet3d.runtime.signals import die_with_parent, ignore_stop_signals
from unet3d.structs import Batch

_PREFETCH = 2
_WORKER_BYTES = 300 * 2**20
_USEFUL_WORKERS = 4


def free_shared_memory() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:  # No such mount: shared memory is ordinary memory.
        return available_memory()


def worker_limits(batch_bytes: int, local_ranks: int) -> dict[str, int]:
    """The most workers a rank can have, by each resource. Half of each memory is left free."""
    in_flight = batch_bytes * (_PREFETCH + 2)
    return {
        "CPU cores": max(available_cores() // local_ranks - 1, 0),
        "/dev/shm": free_shared_memory() // 2 // local_ranks // in_flight,
        "free RAM": available_memory() // 2 // local_ranks // (_WORKER_BYTES + 3 * in_flight),
    }


def choose_workers(
    requested: int | None, on_gpu: bool, limits: dict[str, int]
) -> tuple[int, str | None]:
    """Return the number of workers, and a notice if it is fewer than were asked for."""
    tightest = min(limits, key=limits.__getitem__)
    if requested is None:
        # On a CPU, a worker would only take a core from the model.
        return min(_USEFUL_WORKERS if on_gpu else 0, limits[tightest]), None
    if requested <= limits[tightest]:
        return requested, None
    notice = (
        f"hardware.workers={requested} is too many for the {tightest}; using {limits[tightest]}."
    )
    return limits[tightest], notice


def _start_worker(_index: int) -> None:
    die_with_parent()
    ignore_stop_signals()


def batches(
    stream: ExampleStream,
    start: int,
    batch_size: int,
    placement: Placement,
    workers: int,
    pin_memory: bool,
    heartbeat: Heartbeat,
) -> Generator[Batch, None, None]:
    """Close the generator to end its workers."""
    loader = DataLoader(
        stream,
        batch_size=None,
        sampler=rank_positions(start, batch_size, placement),
        num_workers=workers,
        pin_memory=pin_memory,
        prefetch_factor=_PREFETCH if workers else None,
        worker_init_fn=_start_worker,
    )
    fetched = iter(loader)
    try:
        for positions in rank_positions(start, batch_size, placement):
            # Batches arrive in order, so the rank knows which files it is waiting for.
            files = ", ".join(stream.case_at(position).describe() for position in positions)
            heartbeat.beat("fetch", files)
            yield next(fetched)
    finally:
        processes = list(getattr(fetched, "_workers", ()))
        del fetched  # Asks the workers to leave. One that is stuck ignores that, and SIGTERM too.
        for process in processes:
            process.kill()
