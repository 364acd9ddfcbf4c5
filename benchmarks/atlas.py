"""Train with the README's commands, and judge the samples against patients that it never saw.

The audit must choose an atlas by itself. Some figures need `../shared/judge.py`. Run it again to go
on after a stop.
"""

import argparse
import os
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cascade import draw, scans_on_grid, train_and_sample
from benchmarks.common import write_results
from benchmarks.realism import JUDGE, split
from unet3d import AtlasPipeline, VolumePipeline
from unet3d.data.formats.nifti import read_nifti
from unet3d.evaluation.metrics.descriptors import stack
from unet3d.evaluation.metrics.extractors import DEFAULT_NETWORK, load_network
from unet3d.evaluation.metrics.feature_metrics import feature_figures
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.evaluation.utility.segmenter import Plan, Segmenter, dice, one_of

CPU = torch.device("cpu")
A_SIDE = 24


def dinov2_figures(unseen: torch.Tensor, made: torch.Tensor) -> dict[str, float]:
    network = load_network(DEFAULT_NETWORK, CPU)
    views = [stack(map(network.views, each[:A_SIDE].clamp(-1000, 1000))) for each in (unseen, made)]
    metrics = feature_figures(*views, network.family)
    return {key: metrics[key].estimate.value for key in ("kid", "precision", "recall")}


def labelled(images: Path, labels: Path) -> list[LabelledScan]:
    return [
        LabelledScan(path.name, *(read_nifti(f / path.name).voxels[0] for f in (images, labels)))
        for path in sorted(labels.glob("*.nii*"))
    ]


def label_figures(out: Path, pipeline: AtlasPipeline, steps: int) -> dict[str, float]:
    """A segmenter learns from the real training scans, and is scored on others and on samples."""
    names = dict(list(pipeline.denoiser.conditioner.vocabulary.labels.items())[1:])
    made = labelled(out / "samples", out / "samples" / "labels")
    figures = {"all_labels": np.mean([len(np.unique(s.labels)) > len(names) for s in made])}
    if steps:
        seen, unseen = (
            labelled(out / side / "imagesTr", out / side / "labelsTr")
            for side in ("training", "unseen")
        )
        plan = Plan.of(seen, names, pipeline.geometry.spacing, 32, steps)
        segmenter = Segmenter(plan, 0, CPU, "fp32")
        segmenter.train([one_of(seen)])
        for name, scans in {"dice_real": unseen[:42], "dice_samples": made}.items():
            figures[name] = np.mean([dice(segmenter.segment(s), s.labels) for s in scans])
    return figures


def steering_errors(out: Path, pipeline: AtlasPipeline) -> dict[str, float]:
    """Return each label's largest relative miss, at three volumes for each of three patients."""
    seen = labelled(out / "training" / "imagesTr", out / "training" / "labelsTr")
    voxel, errors = np.prod(pipeline.geometry.spacing) / 1000, {}
    for name, value in list(pipeline.denoiser.conditioner.vocabulary.labels.items())[1:]:
        volumes = [(scan.labels == value).sum() * voxel for scan in seen]
        wanted = np.clip(np.percentile(volumes, (10, 50, 90)), *pipeline.atlas.ranges[name])
        errors[name] = max(
            abs((sample.labels == value).sum() * voxel / ml - 1)
            for ml in wanted[wanted > 0]
            for sample in pipeline(3, steps=1, inputs={name: ml})
        )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--training", type=int, default=20, help="how many scans to train on")
    add("--minutes", type=float, default=10)
    add("--segmenter-steps", type=int, default=0, help="also test the labels with a segmenter")
    add("--seed", type=int, default=0, help="of the split, and of training")
    add("--out", type=Path, default=Path("runs/benchmarks/atlas"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    out = options.out.absolute()
    split(options.scans, out, options.training, options.seed)
    results: dict[str, Any] = train_and_sample(
        out, ("--minutes", options.minutes), 42, options.seed
    )
    print(results, flush=True)

    judge, pipeline = runpy.run_path(str(JUDGE)), VolumePipeline.from_pretrained(out / "run")
    assert isinstance(pipeline, AtlasPipeline)
    seen, unseen = (
        scans.clamp(*judge["WINDOW"]).masked_fill(scans < judge["AIR"], judge["WINDOW"][0])
        for side in ("training", "unseen")
        for scans in [scans_on_grid(out / side, pipeline, out / "cache")]
    )
    made, unseen = judge["load"](out / "samples"), unseen[:42]
    draw(out / "samples.png", [unseen, made], pipeline.geometry.spacing)
    results |= judge["compare"](unseen, made, seen) | dinov2_figures(unseen, made)
    results |= label_figures(out, pipeline, options.segmenter_steps)
    results["steering"] = steering_errors(out, pipeline)
    print(results)
    write_results(out / "atlas.json", results)


if __name__ == "__main__":
    main()
