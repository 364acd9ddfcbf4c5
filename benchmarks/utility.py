"""Train a generator on a few labelled scans, and ask `unet3d utility` whether its samples help.

With --insert, the generator inserts lesions into the labelled scans. Otherwise it is the audit's
choice, and also learns from the unlabelled scans. Run it again to go on after a stop.
"""

import argparse
import json
import os
from pathlib import Path

from benchmarks.common import unet3d
from benchmarks.realism import split
from unet3d.evaluation.utility.verdict import CEILING, LEAST_HEADROOM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--insert", metavar="LABEL")
    add("--training", type=int, default=24, help="how many scans the ceiling sees")
    add("--labelled", type=int, default=8, help="how many of those the other arms see")
    add("--minutes", type=float, default=30, help="of the generator's training")
    add("--count", type=int, default=200, help="how many samples to draw")
    add("--go-on", action="store_true", help="even if the ceiling gains too little")
    add("--split", type=int, default=0, help="the seed that parts the patients")
    add("--out", type=Path, default=Path("runs/benchmarks/utility"))
    options, for_utility = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    out = options.out.absolute()
    split(options.scans, out / "all", options.training, options.split)
    if options.insert:
        split(options.scans, out / "few", options.labelled, options.split)
    else:
        split(options.scans, out / "few", options.training, options.split, options.labelled)
    few, config, run, samples = (
        out / "few/training",
        out / "mine.yaml",
        out / "run",
        out / "samples",
    )
    comparison = ("utility", few, "--test", out / "all/unseen", "--out", out, *for_utility)
    # The baseline and the ceiling come first, since they need no generator.
    unet3d(*comparison, "--ceiling", out / "all/training")
    headroom = json.loads((out / "utility.json").read_bytes())["gains"][CEILING]["value"]
    if headroom < LEAST_HEADROOM and not options.go_on:
        return

    kind: tuple[object, ...] = ()
    asked: tuple[object, ...] = ("--count", options.count)
    if options.insert:
        kind = ("--insert", options.insert)
        hosts = ("--scans", few / "imagesTr", "--masks", few / "labelsTr")
        asked = (*hosts, "--count", options.count // options.labelled)
    if not config.exists():
        files = ("--write-config", config, "--html", out / "audit.html")
        unet3d("audit", few, *kind, "--minutes", options.minutes, *files)
    unet3d("train", f"experiment={config}", f"run.dir={run}")
    unet3d("sample", run, *asked, "--out", samples)
    unet3d(*comparison, "--synthetic", samples, "--run", run)


if __name__ == "__main__":
    main()
