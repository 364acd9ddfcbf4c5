"""What the benchmarks share: the command line, the machine's name, spreads and the JSON file."""

import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from unet3d.runtime.memory import available_cores


def unet3d(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "unet3d", *map(str, words)], check=True)


def checked_out(commit: str, folder: Path) -> Path:
    """The package as it was at `commit`, in a new folder."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "unet3d", "configs"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed_command(
    code: Path, *words: object, check: bool = False, cache: Path | None = None
) -> dict[str, float]:
    """Run the command line of the package in the folder `code`, where its cache is by default."""
    command = [sys.executable, "-m", "unet3d", *map(str, words)]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache or code), "PYTHONPATH": str(code)}
    cpu, wall = _cpu_seconds(), time.perf_counter()
    done = subprocess.run(command, cwd=code, env=environment, capture_output=True, check=check)
    cpu, wall = _cpu_seconds() - cpu, time.perf_counter() - wall
    return {"cpu": cpu, "wall": wall, "status": done.returncode}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def show(values: dict[str, float], unit: str = "") -> str:
    return f"{values['median']:.3g}{unit} ({values['min']:.3g} to {values['max']:.3g})"


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


def write_results(path: Path, results: dict[str, Any], device: str = "cpu") -> None:
    machine = {
        "device": device_name(device),
        "cores": available_cores(),
        "torch": torch.__version__,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, "machine": machine, **results}, indent=1))
    print(f"Wrote {path}")
