"""Train a cascade with the README's commands, and judge it against patients that it never saw.

Its samples are judged. With --restore, so are the unseen scans, after they have been made coarse.
The verdicts need `../shared/judge.py`. Run it again to go on after a stop.
"""

import argparse
import os
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.common import timed_command, write_results
from benchmarks.realism import JUDGE, split
from unet3d import Volume, VolumePipeline
from unet3d.data.preparation.cache import Cache
from unet3d.evaluation.scans import RealScans
from unet3d.jobs.evaluate.folders import cohort_in

CHECKOUT = Path(__file__).parents[1]
SOFT_TISSUE = (-200, 400)
SHOWN = 3


def train_and_sample(out: Path, sizing: Sequence[object], count: int, seed: int) -> dict[str, Any]:
    """Run the README's commands on `out/training`, and time them. `sizing` is for the audit."""
    config, run = out / "mine.yaml", out / "run"

    def cpu_seconds(*words: object) -> float:
        return timed_command(CHECKOUT, *words, check=True, cache=out)["cpu"]

    if not config.exists():
        files = ("--write-config", config, "--html", out / "audit.html")
        cpu_seconds("audit", out / "training", *sizing, *files)
    training = cpu_seconds("train", f"experiment={config}", f"run.dir={run}", f"seed={seed}")
    sampling = cpu_seconds("sample", run, "--count", count, "--out", out / "samples")
    return {"training_cpu_seconds": training, "cpu_seconds_a_sample": sampling / count}


def scans_on_grid(folder: Path, pipeline: VolumePipeline, cache: Path) -> torch.Tensor:
    cohort = cohort_in(folder, None, pipeline.preprocessing, Cache(cache))
    scans = RealScans.of(cohort, pipeline.preprocessing).training
    return torch.from_numpy(np.stack([scan.load() for scan in scans])).float()


def restored(pipeline: VolumePipeline, scans: torch.Tensor, factors: list[int]) -> torch.Tensor:
    affine = np.diag([*np.multiply(pipeline.geometry.spacing, factors)[::-1], 1])
    results = [
        pipeline(source=Volume(coarse.numpy(), affine), indices=[index])[0].voxels[0]
        for index, coarse in enumerate(F.avg_pool3d(scans[:, None], factors))
    ]
    return torch.from_numpy(np.stack(results)).float()


def draw(path: Path, rows: list[torch.Tensor], spacing: tuple[float, float, float]) -> None:
    """One row for each set, with an axial and a sagittal slice of its first volumes."""
    _, depth, height, width = rows[0].shape
    zoom = max(round(220 / width), 1)
    axial = (zoom * width, zoom * height)
    sagittal = (zoom * height, round(zoom * depth * spacing[0] / spacing[1]))
    cell = (axial[0] + sagittal[0], max(axial[1], sagittal[1]))
    sheet = Image.new("L", (SHOWN * cell[0], len(rows) * cell[1]))
    for row, volumes in enumerate(rows):
        greys = np.interp(volumes[:SHOWN].flip(1, 2, 3), SOFT_TISSUE, (0, 255)).astype(np.uint8)
        for column, grey in enumerate(greys):
            left, top = column * cell[0], row * cell[1]
            sheet.paste(Image.fromarray(grey[depth // 2]).resize(axial), (left, top))
            side = Image.fromarray(grey[:, :, width // 2]).resize(sagittal)
            sheet.paste(side, (left + axial[0], top + (cell[1] - sagittal[1]) // 2))
    sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--training", type=int, default=100, help="how many scans to train on")
    add("--minutes", type=float, default=30)
    add("--count", type=int, default=42, help="how many samples to draw")
    add("--restore", type=int, nargs=3, help="the factors to restore from")
    add("--seed", type=int, default=0, help="of the split, and of training")
    add("--out", type=Path, default=Path("runs/benchmarks/cascade"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    out = options.out.absolute()
    split(options.scans, out, options.training, options.seed)
    sizing = ("condition=none", "--cascade", "--minutes", options.minutes)
    results = train_and_sample(out, sizing, options.count, options.seed)

    judge, pipeline = runpy.run_path(str(JUDGE)), VolumePipeline.from_pretrained(out / "run")

    def as_judged(scans: torch.Tensor) -> torch.Tensor:
        return scans.clamp(*judge["WINDOW"]).masked_fill(scans < judge["AIR"], judge["WINDOW"][0])

    seen, unseen = (
        scans_on_grid(out / side, pipeline, out / "cache") for side in ("training", "unseen")
    )
    made = judge["load"](out / "samples")
    draw(out / "samples.png", [unseen, made], pipeline.geometry.spacing)
    results["samples"] = judge["compare"](as_judged(unseen), made, as_judged(seen))
    if options.restore:
        again = restored(pipeline, unseen, options.restore)
        draw(out / "restored.png", [unseen, again], pipeline.geometry.spacing)
        results["restored"] = judge["compare"](as_judged(unseen), as_judged(again))
    print(results)
    write_results(out / "cascade.json", results)


if __name__ == "__main__":
    main()
