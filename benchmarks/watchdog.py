"""What the watchdog and the per-step agreement cost, as a share of a small model's two-rank step.

Two runs differ by more than 1% on their own, so each part is timed directly. Start it with:
torchrun --standalone --nproc-per-node 2 -m benchmarks.watchdog
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import nn

from benchmarks.common import write_results
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.runtime.group import Group
from unet3d.runtime.memory import MemoryGuard
from unet3d.runtime.watchdog.client import Watchdog
from unet3d.training.optimizers import OptimizerSettings, make_optimizer
from unet3d.training.step_result import agree

_PHASES = ("fetch", "forward", "backward", "agree", "update", "log")
_JOB = ["space=voxel", "model=small", "train.batch_size=2"]
_STEPS, _REPEATS = 100, 2000


def mean_seconds(work: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - began) / count


def measure(watchdog: Watchdog, out: Path) -> None:
    (guard,) = psutil.Process().children()
    config, placement = load_config(_JOB), watchdog.placement
    group = Group(placement, 60)
    folder = Path(group.on_main(tempfile.mkdtemp))
    watchdog.attach(folder, folder)
    group.start_collectives(torch.device("cpu"), 60)
    model = build.blueprint(config).network()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    settings = OptimizerSettings(
        config.train.optimizer, 1e-4, (0.9, 0.99), 0.0, model.boundary_parameters()
    )
    optimizer = make_optimizer(settings, dict(model.named_parameters()))
    noisy, is_low = torch.randn(config.train.batch_size, 1, *config.data.shape), MemoryGuard(0)
    looks = []

    def step() -> None:
        wrapped(noisy, 500).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        looks.append(mean_seconds(lambda: watchdog.signals.received() or is_low(), 1))

    mean_seconds(step, 5)
    guard_began = sum(guard.cpu_times()[:2])
    step_seconds = mean_seconds(step, _STEPS)
    losses, norm = torch.ones(1, config.train.batch_size), torch.ones(())
    parts = {
        "guard process": (sum(guard.cpu_times()[:2]) - guard_began) / _STEPS,
        "signal and memory checks": sum(looks) / len(looks),
        "heartbeats": mean_seconds(lambda: [*map(watchdog.heartbeat.beat, _PHASES)], _REPEATS),
        "agreement": mean_seconds(lambda: agree(losses, [{}], norm, max, 0, placement), _REPEATS),
    }
    if placement.is_main:
        share = sum(parts.values()) / step_seconds
        for name, seconds in {"step": step_seconds, **parts}.items():
            print(f"{name}: {seconds * 1e3:.3f} ms")
        print(f"together: {share:.2%} of a step")
        write_results(out, {"step_seconds": step_seconds, "part_seconds": parts, "share": share})
    group.gather("done")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/watchdog.json"))
    options, watchdog = parser.parse_args(), Watchdog(enabled=True, timeout=None)
    watchdog.run(lambda: measure(watchdog, options.out))
