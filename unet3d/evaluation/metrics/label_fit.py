"""Whether each organ of a sample is where its label says, by a segmenter of real scans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from unet3d.data.geometry.grid import subdivided
from unet3d.data.geometry.resample import resample_labels
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import mean_of
from unet3d.evaluation.scans import RealScans, Scan, evenly, one_a_patient, reduced_shape, shrunk
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.runtime.wording import listed
from unet3d.structs import Shape

LEAST_DICE = 30  # Below it on real scans, the segmenter has not learnt the organ.
_MOST_VOXELS, _PATCH = 2**18, 16
_MOST_PATIENTS, _MOST_SAMPLES = 64, 32
_SURPRISE, _MARGIN = 0.05, 0.8


@dataclass(frozen=True)
class Training:
    steps: int
    device: torch.device
    precision: str


@dataclass(frozen=True)
class LabelFit:
    """Each label's Dice on the samples. Its baseline is that on real scans which were left out."""

    dice: dict[str, Metric]
    steps: int
    counts: dict[str, int]  # "training", "held_out" and "synthetic"

    @property
    def judged(self) -> dict[str, Metric]:
        """The labels that the segmenter finds in real scans."""
        return {n: m for n, m in self.dice.items() if m.baseline and m.baseline.value >= LEAST_DICE}

    @property
    def misplaced(self) -> list[str]:
        return [name for name, metric in self.judged.items() if metric.beyond_baseline]

    def __str__(self) -> str:
        if not (judged := self.judged):
            return (
                f"It cannot be said whether the labels fit, since {self.steps} steps taught a "
                "segmenter none of the organs. Give more `--segmenter-steps`."
            )
        pairs = [(m.estimate.value, m.baseline.value) for m in judged.values() if m.baseline]
        own, usual = np.mean(pairs, axis=0)
        text = "The labels fit their images"
        if self.misplaced:
            text = f"The labels of {listed(self.misplaced)} do not fit their images"
        text += (
            f": a segmenter that learnt from real scans overlaps the labels by {own:.0f}% (Dice), "
            f"against {usual:.0f}% in real scans."
        )
        if unlearnt := len(self.dice) - len(judged):
            text += (
                f" That leaves out {unlearnt} of {len(self.dice)} labels, which it did not learn."
            )
        return text


def _labelled(scans: Sequence[Scan], values: Sequence[int], shape: Shape) -> list[LabelledScan]:
    """Reduce the scans that show any of these labels to `shape`, and number the labels from 1."""
    found = []
    for scan in scans:
        if (mask := scan.load_labels()) is not None:
            affine = subdivided(mask.affine, np.divide(shape, mask.shape).tolist())
            own = resample_labels(mask, affine, shape).voxels[0]
            labels = np.select([own == value for value in values], range(1, len(values) + 1))
            if labels.any():
                volume = shrunk(scan.load().astype(np.float32), shape)
                found.append(LabelledScan(scan.patient, volume, labels.astype(np.int16)))
    return found


def dice_metric(name: str, samples: np.ndarray, real: np.ndarray, labels: int) -> Metric:
    """It is beyond its baseline if it is a fifth lower, and chance does not explain that."""
    is_lower = min(len(samples), len(real)) > 1 and samples.mean() < _MARGIN * real.mean()
    if is_lower and (samples.var() or real.var()):
        sides = [each for v in (samples, real) for each in (v.mean(), v.std(ddof=1), len(v))]
        is_lower = stats.ttest_ind_from_stats(*sides, True, "less").pvalue < _SURPRISE / labels
    estimate, baseline = mean_of(samples.tolist()), mean_of(real.tolist())
    return Metric(f"Dice of {name}", estimate, "high", baseline, bool(is_lower))


def label_fit(
    real: RealScans, samples: Sequence[Scan], own: Mapping[str, int], training: Training
) -> LabelFit | None:
    """`own` numbers the samples' labels. Return None if either side has too few label maps."""
    names = [name for name, value in real.labels.items() if value and name in own]
    if not (names and training.steps and len(samples) >= FEWEST_PATIENTS):
        return None
    geometry, patients = real.geometry, one_a_patient([*real.training, *real.held_out])
    shape, patients = reduced_shape(geometry, _MOST_VOXELS), patients[-_MOST_PATIENTS:]
    chosen = [samples[at] for at in evenly(len(samples), _MOST_SAMPLES)]
    made = _labelled(chosen, [own[name] for name in names], shape)
    known = _labelled(patients if made else [], [real.labels[name] for name in names], shape)
    if min(len(made), len(known)) < FEWEST_PATIENTS:
        return None
    # The scans that the generator held out come last, so the segmenter holds them out too.
    seen, unseen = known[: -(len(known) // 3)], known[-(len(known) // 3) :]
    labels = {name: number for number, name in enumerate(names, start=1)}
    spacing = (np.multiply(geometry.spacing, geometry.shape) / shape).tolist()
    # MONAI takes seconds to import.
    from unet3d.evaluation.metrics.label_dice import StoredSegmenter
    from unet3d.evaluation.utility.segmenter import Plan

    plan = Plan.of(seen, labels, spacing, _PATCH, training.steps)
    segmenter = StoredSegmenter(plan, training.device, training.precision, seen, patients)
    sides = zip(names, segmenter.dice_by_label(made), segmenter.dice_by_label(unseen), strict=True)
    dice = {
        name: dice_metric(name, found, usual, len(names))
        for name, found, usual in sides
        if len(found) and len(usual)
    }
    counts = {"training": len(seen), "held_out": len(unseen), "synthetic": len(made)}
    return LabelFit(dice, training.steps, counts)
