"""Train on some scans with the README's commands, and judge the samples against the others.

The scans must share one shape. `../shared/judge.py` adds an independent verdict, if it is there.
"""

import argparse
import json
import os
import resource
import runpy
import shutil
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import unet3d, write_results
from unet3d.data.formats.nifti import read_nifti

JUDGE = Path("../shared/judge.py")


def split(
    scans: Path, out: Path, training: int, seed: int = 0, labelled: int | None = None
) -> None:
    """Copy a Decathlon folder into `training` and `unseen`, with only `labelled` training masks."""
    names = sorted(path.name for path in scans.glob("imagesTr/*.nii*"))
    labels = json.loads((scans / "dataset.json").read_bytes())["labels"]
    for place, index in enumerate(np.random.default_rng(seed).permutation(len(names))):
        side = out / ("training" if place < training else "unseen")
        has_mask = labelled is None or not labelled <= place < training
        for part in ("imagesTr", "labelsTr")[: 1 + has_mask]:
            (side / part).mkdir(parents=True, exist_ok=True)
            if not (side / part / names[index]).exists():
                shutil.copy(scans / part / names[index], side / part)
        (side / "dataset.json").write_text(json.dumps({"labels": labels}))


def train(out: Path, overrides: list[str]) -> float:
    """On `out/training`, with the audit's config unless one is named. Return the CPU seconds."""
    root, config = out / "training", out / "proposed.yaml"
    shape = f"data.shape={list(read_nifti(next(root.glob('imagesTr/*'))).shape)}"
    page = ("--html", out / "audit.html")
    unet3d("audit", root, shape, "condition=none", *page, "--write-config", config, "--overwrite")
    began = resource.getrusage(resource.RUSAGE_CHILDREN)
    unet3d(
        "train",
        f"experiment={config}",
        f"data.root={root}",
        shape,
        f"run.dir={out / 'run'}",
        *overrides,
    )
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended.ru_utime + ended.ru_stime - began.ru_utime - began.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("overrides", nargs="*", help="for training, such as train.steps=1200")
    add("--training", type=int, default=100, help="how many scans to train on")
    add("--seed", type=int, default=0, help="of the split, and of training")
    add("--out", type=Path, default=Path("runs/benchmarks/realism"))
    options = parser.parse_intermixed_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    out, samples = options.out, options.out / "samples"
    split(options.scans, out, options.training, options.seed)
    overrides = [f"seed={options.seed}", *options.overrides]
    results = {"overrides": overrides, "cpu_seconds": train(out, overrides)}
    count = min(len(list(out.glob("unseen/imagesTr/*"))), 42)
    unet3d("sample", out / "run", "--count", count, "--batch-size", 6, "--out", samples)
    if JUDGE.exists():
        judge = runpy.run_path(str(JUDGE))
        results |= judge["compare"](
            *map(judge["load"], (out / "unseen", samples, out / "training"))
        )
    unet3d("evaluate", "--real", out / "unseen", "--synthetic", samples, "--out", out)
    report = json.loads((out / "evaluation.json").read_bytes())
    results["classifier"] = report["classifier"]
    print(results)
    write_results(out / "realism.json", results)


if __name__ == "__main__":
    main()
