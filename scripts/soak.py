"""Kill a two-rank job's ranks at random, and compare its end with that of an undisturbed job.

From the checkout: python -m scripts.soak [--kills 100]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import runs
from tests.support.launched import Job, accelerate_launch, wait_until

_STEPS_PER_KILL = 10


def _wait_for_moment(job: Job, run: Path, step: int, rng: random.Random) -> str:
    moment = rng.choices(["training", "saving", "starting"], weights=[6, 3, 1])[0]
    if moment == "starting":
        time.sleep(rng.uniform(0, 8))
        return moment
    metrics = run / "metrics.jsonl"
    stale = metrics.exists() and metrics.stat().st_mtime_ns
    wait_until(lambda: metrics.exists() and metrics.stat().st_mtime_ns != stale)
    job.reach(run, step)
    if moment == "training":
        time.sleep(rng.uniform(0, 0.1))
    else:
        deadline = time.monotonic() + 30
        while not any(run.glob("checkpoints/.partial-*")) and not any(run.glob(".partial-*/")):
            assert time.monotonic() < deadline, "no save began"
            time.sleep(0.001)
    return moment


def soak(folder: Path, kills: int, seed: int) -> list[str]:
    rng, moments = random.Random(seed), Counter[str]()
    overrides = (
        f"train.steps={(kills + 5) * _STEPS_PER_KILL}",
        *("train.checkpoint_every=3", "train.validate_every=20", "model.dropout=0.1"),
        "hardware.preflight=false",
    )
    with Job(accelerate_launch(), *overrides, f"run.dir={folder / 'whole'}") as job:
        assert job.finish(seconds=3600) == 0
    run = folder / "killed"
    with Job(accelerate_launch("--max_restarts", kills), *overrides, f"run.dir={run}") as job:
        for kill in range(1, kills + 1):
            ranks = wait_until(
                lambda: (found := [job.rank(0), job.rank(1)]) and all(found) and found
            )
            moment = _wait_for_moment(job, run, kill * _STEPS_PER_KILL, rng)
            victims = rng.choice([ranks[:1], ranks[1:], ranks])
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            assert not psutil.wait_procs(ranks, timeout=60)[1], "a rank outlived its peer"
            moments[moment] += 1
            print(f"kill {kill}: {moment}, near step {runs.last_step(run)}", flush=True)
        assert job.finish(seconds=3600) == 0
        resumes = job.output.count("Resuming from step")
    print(f"{kills} kills ({dict(moments)}), {resumes} resumes, {runs.last_step(run)} steps")
    return runs.differences(folder / "whole", run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        different = soak(Path(scratch), options.kills, options.seed)
    print(f"DIFFERENT: {different}" if different else "Bit-identical.")
    sys.exit(bool(different))
