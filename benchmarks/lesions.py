"""Train a lesion model with the documented commands, and insert into patients that it never saw.

The texture's verdict needs `../shared/judge.py`. Run it again to go on after a stop.
"""

import argparse
import json
import os
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.common import spread, timed_command, write_results
from benchmarks.realism import JUDGE, split
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.geometry.grid import spacing_of, to_ras
from unet3d.kinds.lesions.measures import grown, rim_for

CHECKOUT = Path(__file__).parents[1]
BOX = (16, 56, 56)
SOFT_TISSUE = (-150, 200)


def voxels(path: Path) -> np.ndarray:
    return to_ras(read_nifti(path)).voxels[0].astype(np.float32)


def texture_ratio(scan: np.ndarray, lesion: np.ndarray, labelled: np.ndarray) -> float:
    """Return the fine texture's standard deviation inside, over that of the soft tissue around."""
    detail = scan - ndimage.gaussian_filter(scan, (0, 1, 1))
    is_hard = (scan < SOFT_TISSUE[0]) | (scan > SOFT_TISSUE[1])
    around = grown(lesion, (3, 10, 10)) & ~grown(labelled, (1, 3, 3)) & ~grown(is_hard, (0, 2, 2))
    return float(detail[~grown(~lesion, (0, 2, 2))].std() / detail[around].std())


def box_around(scan: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    corner = np.argwhere(lesion).mean(axis=0) - np.divide(BOX, 2)
    corner = corner.round().astype(int).clip(0, np.subtract(scan.shape, BOX))
    return scan[tuple(map(slice, corner, corner + BOX))]


def cases(unseen: Path, samples: Path) -> Iterator[tuple[dict[str, float], dict[str, np.ndarray]]]:
    """Yield each sample's figures, and boxes around its lesions and around the new one's place."""
    for path in sorted(samples.glob("*.nii.gz")):
        name = json.loads((samples / "records" / f"{path.name[:-7]}.json").read_bytes())
        name = name["request"]["scan"]["name"]
        before, old = voxels(unseen / "imagesTr" / name), voxels(unseen / "labelsTr" / name)
        after, labels = voxels(path), voxels(samples / "labels" / path.name)
        new, spacing = labels != old, spacing_of(read_nifti(path).affine)
        figures = {
            "ml": new.sum() * np.prod(spacing) / 1000,
            "labels lost": (new & (old > 0)).sum(),
            "voxels changed beyond the rim": (after != before)[~grown(new, rim_for(spacing))].sum(),
            "texture ratio, real": texture_ratio(before, old > 0, old > 0),
            "texture ratio, inserted": texture_ratio(after, new, labels > 0),
        }
        figures = {key: float(value) for key, value in figures.items()}
        boxes = {
            "real": box_around(before, old > 0),
            "inserted": box_around(after, new),
            "untouched": box_around(before, new),
        }
        yield figures, boxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--label", default="tumour")
    add("--training", type=int, default=24, help="how many scans to train on")
    add("--minutes", type=float, default=30)
    add("--volume", default="10:40", help="of the new lesions, in ml")
    add("--out", type=Path, default=Path("runs/benchmarks/lesions"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    out = options.out.absolute()
    config, run, unseen = out / "lesions.yaml", out / "run", out / "unseen"
    samples = out / f"samples-{options.volume}"

    def cpu_seconds(*words: object) -> float:
        return timed_command(CHECKOUT, *words, check=True, cache=out)["cpu"]

    split(options.scans, out, options.training)
    if not config.exists():
        sizing = ("--insert", options.label, "--minutes", options.minutes)
        files = ("--write-config", config, "--html", out / "audit.html")
        cpu_seconds("audit", out / "training", *sizing, *files)
    inputs = ("--scans", unseen / "imagesTr", "--masks", unseen / "labelsTr")
    seconds = {
        "training": cpu_seconds("train", f"experiment={config}", f"run.dir={run}"),
        "sampling": cpu_seconds(
            "sample", run, *inputs, "--volume", options.volume, "--out", samples
        ),
    }
    results = judged(unseen, samples) | {"cpu_seconds": seconds}
    print(results)
    write_results(out / f"lesions-{options.volume}.json", results)


def judged(unseen: Path, samples: Path) -> dict[str, object]:
    figures, boxes = zip(*cases(unseen, samples), strict=True)
    judge = runpy.run_path(str(JUDGE))

    def texture(*kinds: str) -> float:
        sides = (torch.from_numpy(np.stack([each[kind] for each in boxes])) for kind in kinds)
        return judge["accuracy"](*(side.clamp(*judge["WINDOW"]) for side in sides), (8, 12, 12))

    spreads = {key: spread([each[key] for each in figures]) for key in figures[0]}
    return {
        "lesions": len(figures),
        **spreads,
        "texture": texture("real", "inserted"),
        # A box holds more than its lesion. This control is real on both sides.
        "texture with nothing inserted": texture("real", "untouched"),
    }


if __name__ == "__main__":
    main()
