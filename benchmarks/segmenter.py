"""Do synthetic cases help a segmenter that has a few labelled scans and many unlabelled ones?

The scans must share one shape. Generator and segmenter see the same labels, and no test scan.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from monai import transforms
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet
from scipy import stats

from benchmarks import realism
from benchmarks.common import unet3d, write_results
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.geometry.grid import to_ras
from unet3d.data.layouts.decathlon import read_labels
from unet3d.data.stream.sides import Mirror

Case = tuple[torch.Tensor, torch.Tensor | None]  # A scan, and its labels if it has any.
BASELINE = "classic augmentation"


def read_cases(scans: Path, masks: Path) -> list[Case]:
    def read(path: Path) -> torch.Tensor:
        return torch.from_numpy(to_ras(read_nifti(path)).voxels.astype(np.float32))

    return [
        (read(path).clamp(-300, 500) / 200, read(mask).long() if mask.exists() else None)
        for path in sorted(scans.glob("*.nii.gz"))
        for mask in [masks / path.name]
    ]


class Segmenter:
    """A small nnU-Net with strong augmentation. Each pool fills an equal share of every batch."""

    def __init__(self, pools: list[list[Case]], labels: dict[str, int], steps: int, seed: int):
        torch.manual_seed(seed)
        self._rng, self._mirror = np.random.default_rng(seed), Mirror.of(labels, [])
        self._classes = max(labels.values()) + 1
        self._transform = self._augmentation(pools[0][0][0].shape[1:]).set_random_state(seed)
        self._network = DynUNet(3, 1, self._classes, [3] * 3, [1, 2, 2], [2, 2], [16, 32, 48])
        loss = DiceCELoss(include_background=False, softmax=True, batch=True)
        optimizer = torch.optim.AdamW(self._network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.1)
        for _ in range(steps):
            drawn = [self._draw(pool) for pool in pools * (2 // len(pools))]
            scans, masks = (torch.stack(part) for part in zip(*drawn, strict=True))
            optimizer.zero_grad()
            loss(self._network(scans), masks).backward()
            optimizer.step()
            schedule.step()

    @staticmethod
    def _augmentation(shape: torch.Size) -> transforms.Compose:
        both, side = ("scan", "mask"), max(shape)
        affine = {"rotate_range": [0.15] * 3, "scale_range": [0.15] * 3}
        affine |= {"translate_range": [0.06 * size for size in shape], "padding_mode": "border"}
        return transforms.Compose(
            [
                transforms.Rand3DElasticd(
                    both, (side / 9, side / 7), (0, 2 * side), prob=0.7, **affine
                ),
                transforms.RandScaleIntensityd("scan", 0.1, prob=0.3),
                transforms.RandShiftIntensityd("scan", 0.05, prob=0.3),
                transforms.RandAdjustContrastd("scan", 0.2, (0.85, 1.2)),
                transforms.RandGaussianNoised("scan", 0.2, std=0.1),
            ]
        )

    def _draw(self, pool: list[Case]) -> tuple[torch.Tensor, torch.Tensor]:
        scan, mask = pool[self._rng.integers(len(pool))]
        if self._rng.random() < 0.5:
            swapped = self._mirror.of_mask(mask.numpy()).astype(np.int64)
            scan, mask = scan.flip(-1), torch.from_numpy(swapped).flip(-1)
        # One-hot, so that a label a few voxels wide is interpolated and not torn.
        one_hot = F.one_hot(mask[0], self._classes).movedim(-1, 0).float()
        changed = self._transform({"scan": scan, "mask": one_hot})
        return changed["scan"].as_tensor(), changed["mask"].as_tensor()

    @torch.no_grad()
    def __call__(self, scan: torch.Tensor) -> torch.Tensor:
        return self._network.eval()(scan[None]).argmax(1)


def dice(found: torch.Tensor, truth: torch.Tensor) -> float:
    """The mean over the structures that the case has."""
    pairs = ((found == value, truth == value) for value in truth.unique()[1:])
    return float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))


def generate(out: Path, seed: int, options: argparse.Namespace) -> list[Case]:
    overrides = ["condition=joint", f"seed={seed}", f"train.steps={options.generator_steps}"]
    overrides += ["data.validation_fraction=0", "train.validate_every=0", "train.preview_every=0"]
    overrides.append("data.augment.affine_probability=0.5")  # The few labels need it most.
    if options.start_from:  # Without its run folder, whose held-out scans would stay held out.
        source = Path(options.start_from.format(seed)) / "run" / "model"
        start = shutil.copytree(source, out / "start", dirs_exist_ok=True)
        overrides.append(f"train.init_from={start}")
    realism.train(out, overrides)
    samples, sampling = out / "samples", ("--batch-size", 6, "--steps", 12, "--drop-implausible")
    unet3d("sample", out / "run", "--count", options.count, *sampling, "--out", samples)
    return read_cases(samples, samples / "labels")


def measure(seed: int, options: argparse.Namespace) -> dict[str, float]:
    out = options.out / f"split-{seed}"
    realism.split(options.scans, out, options.training, seed, options.labelled)
    labels = read_labels(json.loads((options.scans / "dataset.json").read_bytes()))
    training, test = (
        read_cases(out / side / "imagesTr", out / side / "labelsTr")
        for side in ("training", "unseen")
    )
    real, synthetic = (
        [case for case in training if case[1] is not None],
        generate(out, seed, options),
    )
    baseline = Segmenter([real], labels, options.steps, seed)
    guessed = [(scan, baseline(scan)) for scan, mask in training if mask is None]
    arms = {BASELINE: baseline} | {
        name: Segmenter([real, pool], labels, options.steps, seed)
        for name, pool in {"synthetic cases": synthetic, "self-training": guessed}.items()
    }
    scores = {
        name: float(np.mean([dice(segmenter(scan), mask) for scan, mask in test]))
        for name, segmenter in arms.items()
    }
    print(f"Split {seed}, with {len(synthetic)} synthetic cases: {scores}", flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, labelsTr and dataset.json")
    add("--splits", type=int, default=3)
    add("--training", type=int, default=100, help="how many scans to train on")
    add("--labelled", type=int, default=8, help="how many of those keep their masks")
    add("--generator-steps", type=int, default=1000)
    add("--start-from", help="the --out of benchmarks.realism, with {} for each split's --seed")
    add("--count", type=int, default=60, help="how many cases to sample")
    add("--steps", type=int, default=500, help="of each segmenter")
    add("--out", type=Path, default=Path("runs/benchmarks/segmenter"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    splits = [measure(seed, options) for seed in range(options.splits)]
    results = {name: [scores[name] for scores in splits] for name in splits[0]}
    for name, scores in results.items():
        line, gains = f"{name}: Dice {np.mean(scores):.3f}", np.subtract(scores, results[BASELINE])
        if name != BASELINE and len(gains) > 1:  # Over splits, so that it covers training's luck.
            margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
            line += f", {gains.mean():+.3f} ± {margin:.3f}"
        print(line)
    write_results(options.out / "segmenter.json", {"dice_by_split": results})


if __name__ == "__main__":
    main()
