"""Whether samples' label maps are plausible and fit their voxels, judged by the real ones."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from unet3d.data.geometry.grid import spacing_of
from unet3d.evaluation.metrics.fidelity import MOST_SCANS
from unet3d.evaluation.metrics.statistics import Estimate, mean_of
from unet3d.evaluation.scans import Scan, evenly
from unet3d.structs import Spacing

WHOLE = 0.9  # A label is in one piece if this share of it is connected.
FEWEST_MASKS = 4
_USUAL = 0.9  # What this share of the real cases shows is expected of every sample.
_VOLUME_MARGIN = 1.5
_OFF_CENTRE = 0.05  # Of the width. Nearer to the middle, a label is on neither side.
_SIDES = {-1: "left", 1: "right"}


@dataclass(frozen=True)
class Structure:
    """One label in one case."""

    millilitres: float
    largest_piece: float
    side: int  # -1 is the patient's left.


Structures = dict[str, Structure]  # Without the labels that are absent.


def structures_in(mask: np.ndarray, labels: Mapping[str, int], spacing: Spacing) -> Structures:
    found, boxes = {}, ndimage.find_objects(mask.astype(np.int32))
    for name, value in labels.items():
        if 0 < value <= len(boxes) and (box := boxes[value - 1]):
            inside = mask[box] == value
            pieces = np.bincount(ndimage.label(inside, np.ones((3, 3, 3)))[0][inside])
            across = (inside.nonzero()[2].mean() + box[2].start + 0.5) / mask.shape[2] - 0.5
            found[name] = Structure(
                float(inside.sum() * np.prod(spacing) / 1000),
                float(pieces.max() / pieces.sum()),
                int(np.sign(across)) if abs(across) > _OFF_CENTRE else 0,
            )
    return found


def measure_cases(
    scans: Sequence[Scan], labels: Mapping[str, int], most: int = MOST_SCANS
) -> dict[str, Structures]:
    """Measure the structures of each scan that has a label map, at that scan's own spacing."""
    masks = ((scans[at].name, scans[at].load_labels()) for at in evenly(len(scans), most))
    return {
        name: structures_in(mask.voxels[0], labels, spacing_of(mask.affine))
        for name, mask in masks
        if mask is not None
    }


@dataclass(frozen=True)
class Expectation:
    """What nine real cases in ten show of one label. A tumour may be absent or in pieces."""

    present: bool
    whole: bool
    side: int  # 0 is any.
    millilitres: tuple[float, float]

    @classmethod
    def of(cls, real: Sequence[Structure], cases: int) -> "Expectation":
        low, high = np.percentile([each.millilitres for each in real], (2.5, 97.5))
        sides = [each.side for each in real]
        return cls(
            len(real) >= _USUAL * cases,
            bool(np.mean([each.largest_piece >= WHOLE for each in real]) >= _USUAL),
            next((side for side in _SIDES if sides.count(side) >= _USUAL * len(real)), 0),
            (low / _VOLUME_MARGIN, high * _VOLUME_MARGIN),
        )

    def faults(self, found: Structure | None) -> Iterator[str]:
        if found is None:
            if self.present:
                yield "missing"
            return
        if self.whole and found.largest_piece < WHOLE:
            yield "in pieces"
        if self.side and found.side != self.side:
            yield f"not on the {_SIDES[self.side]}"
        if not self.millilitres[0] <= found.millilitres <= self.millilitres[1]:
            yield "too small" if found.millilitres < self.millilitres[0] else "too large"


class AnatomyCheck:
    def __init__(self, real: Sequence[Structures]) -> None:
        self.real, names = real, dict.fromkeys(name for case in real for name in case)
        self.expected = {
            name: Expectation.of([case[name] for case in real if name in case], len(real))
            for name in names
        }

    def faults(self, case: Structures) -> list[str]:
        """List faults such as "left_parotid is in pieces". A plausible case has none."""
        return [
            f"{name} is {fault}"
            for name, expected in self.expected.items()
            for fault in expected.faults(case.get(name))
        ]

    def summary(self, name: str, cases: Sequence[Structures]) -> dict[str, Any]:
        """Summarise one label. Its shape, side and volume count only where it is present."""
        found, side = [case[name] for case in cases if name in case], self.expected[name].side

        def share(answers: list[bool]) -> float | None:
            return float(np.mean(answers)) if answers else None

        return {
            "present": len(found) / len(cases),
            "in_one_piece": share([each.largest_piece >= WHOLE for each in found]),
            "on_its_side": share([each.side == side for each in found if side]),
            "millilitres": vars(mean_of([each.millilitres for each in found])) if found else None,
        }


@dataclass(frozen=True)
class AnatomyReport:
    check: AnatomyCheck
    samples: dict[str, Structures]

    def faults(self) -> dict[str, list[str]]:
        found = {name: self.check.faults(case) for name, case in self.samples.items()}
        return {name: faults for name, faults in found.items() if faults}

    def by_label(self) -> dict[str, dict[str, dict[str, Any]]]:
        sides = {"real": self.check.real, "synthetic": [*self.samples.values()]}
        return {
            name: {side: self.check.summary(name, cases) for side, cases in sides.items()}
            for name in self.check.expected
        }

    def as_json(self) -> dict[str, Any]:
        return {"cases": len(self.samples), "faults": self.faults(), "labels": self.by_label()}

    def __str__(self) -> str:
        faults, real = self.faults(), self.check.real
        text = (
            f"{len(self.samples) - len(faults)} of {len(self.samples)} label maps are plausible, "
            f"as are {sum(not self.check.faults(case) for case in real)} of {len(real)} real ones."
        )
        if not faults:
            return text
        counts = Counter(fault for found in faults.values() for fault in found).most_common(3)
        listed = "; ".join(f"{fault} in {count}" for fault, count in counts)
        return f"{text} Most often, {listed}. `sample --drop-implausible` leaves such cases out."


def mean_by_label(scans: Sequence[Scan], labels: Mapping[str, int]) -> dict[str, Estimate]:
    """Return each label's mean voxel value, averaged over the scans that have the label."""
    means: dict[str, list[float]] = {name: [] for name in labels}
    for index in evenly(len(scans) if labels else 0, MOST_SCANS):
        if (mask := scans[index].load_labels()) is not None:
            volume, values = scans[index].load(), mask.voxels[0]
            chosen = values * np.isin(values, list(labels.values()))  # The rest is background.
            for name, value in labels.items():
                if (inside := chosen == value).any():
                    means[name].append(volume[inside].mean())
    return {name: mean_of(each) for name, each in means.items() if each}
