"""Run an all-reduce in child processes, which can be killed if it hangs."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import IO

from unet3d.checks.doctor.transports import Transport, Trial
from unet3d.runtime.console import no_progress
from unet3d.runtime.processes import module_command

DEADLINE_SECONDS = 60
PROGRESS = "part done"


@dataclass(frozen=True)
class ProbeRank:
    rank: int
    world_size: int
    device: str
    elements: int
    # The children meet in this file or, without one, under `prefix` in the job's own store.
    file: str | None = None
    prefix: str = ""


def _lines(output: IO[bytes]) -> list[str]:
    return os.pread(output.fileno(), 1 << 24, 0).decode(errors="replace").strip().splitlines()


def _with_nccl_log(failure: str, outputs: Sequence[IO[bytes]]) -> str:
    """NCCL names the real cause on standard output."""
    lines = (line for output in outputs for line in _lines(output))
    warnings = dict.fromkeys(line.partition("NCCL WARN")[2].strip() for line in lines)
    causes = "; ".join(list(filter(None, warnings))[:3])
    return f"{failure}. NCCL says: {causes}" if causes else failure


def run_probe(
    transport: Transport,
    ranks: Sequence[ProbeRank],
    deadline: float = DEADLINE_SECONDS,
    on_progress: Callable[[], object] = no_progress,
) -> Trial:
    """Try an all-reduce. Each part has its own `deadline`, so only a hung link fails."""
    with ExitStack() as stack:
        children = []
        for rank in ranks:
            result, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            command = module_command("unet3d.checks.doctor.probe_rank", json.dumps(asdict(rank)))
            child = subprocess.Popen(
                command,
                env={"NCCL_DEBUG": "WARN", **os.environ, **transport.settings},
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=errors,
            )
            stack.callback(_end, child)
            children.append((child, result, errors))

        outputs, parts = [result for _, result, _ in children], 0
        end = time.monotonic() + deadline
        while time.monotonic() < end:
            for child, _, errors in children:
                if child.poll():
                    failure = f"{(_lines(errors) or ['no output'])[-1]} (status {child.returncode})"
                    return Trial(transport, _with_nccl_log(failure, outputs))
            finished = all(child.returncode == 0 for child, _, _ in children)
            lines = _lines(outputs[0])  # NCCL may print its own lines among ours.
            if finished:
                timed = [line for line in lines if line.startswith("seconds ")]
                return Trial(transport, None, float(timed[0].split()[1]))
            if lines.count(PROGRESS) > parts:
                parts, end = lines.count(PROGRESS), time.monotonic() + deadline
                on_progress()
            time.sleep(0.05)
        return Trial(transport, _with_nccl_log(f"no result within {deadline:g} s", outputs))


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver cannot be reaped.
        child.wait(5)
