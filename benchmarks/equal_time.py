"""Give a cascade, a single model and MONAI's 3D DDPM tutorial the same CPU time, and judge them.

The scans must share one shape, and the verdicts need `../shared/judge.py`.
"""

import argparse
import os
import runpy
import time
from pathlib import Path

import torch

from benchmarks import ddpm_tutorial
from benchmarks.cascade import draw, train_and_sample
from benchmarks.common import write_results
from benchmarks.realism import JUDGE, split
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.geometry.grid import spacing_of

CONTENDERS = ("cascade", "quick", "monai")


def tutorial(
    scans: torch.Tensor, window: tuple[int, int], minutes: float, count: int
) -> tuple[torch.Tensor, dict[str, float]]:
    low, high = window
    scaled, began = (scans[:, None] - low) / (high - low), time.process_time()
    network = ddpm_tutorial.train(scaled, 60 * minutes)
    trained = time.process_time()
    samples = ddpm_tutorial.sample(network, scaled.shape[1:], count)
    times = {
        "training_cpu_seconds": trained - began,
        "cpu_seconds_a_sample": (time.process_time() - trained) / count,
        "full_width_pass_seconds": ddpm_tutorial.seconds_a_pass_at_full_width(scaled.shape[1:]),
    }
    return low + (high - low) * samples[:, 0].clamp(0, 1), times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--training", type=int, default=100, help="how many scans to train on")
    add("--minutes", type=float, default=10)
    add("--count", type=int, default=24, help="how many samples to draw")
    add("--out", type=Path, default=Path("runs/benchmarks/equal-time"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)

    judge = runpy.run_path(str(JUDGE))
    for name in options.only:
        out = options.out.absolute() / name
        split(options.scans, out, options.training)
        seen, unseen = (judge["load"](out / side) for side in ("training", "unseen"))
        if name == "monai":
            made, results = tutorial(seen, judge["WINDOW"], options.minutes, options.count)
            made = made.masked_fill(made < judge["AIR"], judge["WINDOW"][0])
        else:
            kind = "--cascade" if name == "cascade" else "--no-cascade"
            sizing = (kind, f"data.shape={list(seen.shape[1:])}", "--minutes", options.minutes)
            results = train_and_sample(out, ("condition=none", *sizing), options.count, seed=0)
            made = judge["load"](out / "samples")
        spacing = spacing_of(read_nifti(next(out.glob("unseen/imagesTr/*"))).affine)
        draw(out / "samples.png", [unseen, made], spacing)
        results |= judge["compare"](unseen, made, seen)
        print(name, results)
        write_results(out / "results.json", results)


if __name__ == "__main__":
    main()
