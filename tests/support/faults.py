"""A training set that misbehaves, and a `train.py` that uses it.

FAULT is `kind:rank:position`. The fault strikes that rank's first batch at or past the position.
"""

import ctypes
import os
import signal
import sys
import time
from dataclasses import replace

import torch

from unet3d.cli.main import main
from unet3d.data.stream.examples import ExampleStream


def _raise(error):
    raise error


def _poison(batch, value):
    return replace(batch, voxels=torch.full_like(batch.voxels, value))


FAULTS = {
    "nan": lambda batch: _poison(batch, float("nan")),
    "nan-from-now-on": lambda batch: _poison(batch, float("nan")),
    "exception": lambda batch: _raise(KeyError("planted fault")),
    "out-of-memory": lambda batch: torch.empty(2**60, dtype=torch.uint8),
    "sleep": lambda batch: time.sleep(600),
    "slow-from-now-on": lambda batch: time.sleep(0.2) or batch,
    # PyDLL keeps the GIL during the call, and `pause` in a loop survives signal handlers.
    "hold-gil": lambda batch: [*map(ctypes.PyDLL(None).sleep, [600] * 100)],
    "kill": lambda batch: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda batch: os.kill(os.getpid(), signal.SIGTERM) or batch,
    "int": lambda batch: os.kill(os.getpid(), signal.SIGINT) or batch,
    "usr1": lambda batch: os.kill(os.getpid(), signal.SIGUSR1) or batch,
}


def install(fault):
    kind, rank, position = fault.split(":")
    if rank != os.environ.get("RANK", "0") or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        return
    healthy, struck = ExampleStream.__getitem__, []

    def faulty(stream, positions):
        batch = healthy(stream, positions)
        if positions[0] < int(position) or (struck and not kind.endswith("from-now-on")):
            return batch
        struck.append(True)
        print(f"planted in {batch.names[0]}", file=sys.stderr, flush=True)
        return FAULTS[kind](batch)

    ExampleStream.__getitem__ = faulty


if __name__ == "__main__":
    import unet3d.data.stream.loader

    # Lets a drill have workers on a machine with few cores.
    unet3d.data.stream.loader.available_cores = lambda: 16
    install(os.environ["FAULT"])
    raise SystemExit(main(["train", *sys.argv[1:]]))
