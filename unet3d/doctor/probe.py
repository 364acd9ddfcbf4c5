"""Run an all-reduce in child processes, which can be killed if it hangs."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import IO

from unet3d.doctor.transports import Transport, Trial
from unet3d.runtime.processes import module_command

DEADLINE_SECONDS = 60


@dataclass(frozen=True)
class ProbeRank:
    rank: int
    world_size: int
    device: str
    elements: int
    # The children meet in this file or, without one, under `prefix` in the job's own store.
    file: str | None = None
    prefix: str = ""


def _last_line(output: IO[bytes]) -> str:
    output.seek(0)
    return (output.read().decode(errors="replace").strip().splitlines() or ["no output"])[-1]


def run_probe(
    transport: Transport, ranks: Sequence[ProbeRank], deadline: float = DEADLINE_SECONDS
) -> Trial:
    with ExitStack() as stack:
        children = []
        for rank in ranks:
            result, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            command = module_command("unet3d.doctor.probe_rank", json.dumps(asdict(rank)))
            child = subprocess.Popen(
                command,
                env=os.environ | transport.settings,
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=errors,
            )
            stack.callback(_end, child)
            children.append((child, result, errors))

        end = time.monotonic() + deadline
        while time.monotonic() < end:
            for child, _, errors in children:
                if child.poll():
                    return Trial(transport, f"{_last_line(errors)} (status {child.returncode})")
            if all(child.returncode == 0 for child, _, _ in children):
                children[0][1].seek(0)  # NCCL may print its own lines around the result.
                timed = [line for line in children[0][1] if line.startswith(b"seconds ")]
                return Trial(transport, None, float(timed[0].split()[1]))
            time.sleep(0.05)
        return Trial(transport, f"no result within {deadline:g} s")


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver cannot be reaped.
        child.wait(5)
