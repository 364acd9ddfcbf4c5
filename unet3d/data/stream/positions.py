"""Where labels lie in a cohort's masks: on one side of the body, or as mirror images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

MOST_MASKS = 64  # More of a cohort would say nothing new.
_MOST_SAMPLES = 128  # Along each axis of a mask.
_USUAL = 0.9  # The share of the masks that must agree.
_OFF_MIDLINE = 0.5  # In a label's own spreads. About 70% of its voxels then lie on one side.
_SIZE_RATIO = 2.0  # Twins are more alike than this.


@dataclass(frozen=True)
class Position:
    centre: np.ndarray  # (depth, height, width) in mm, the last from the midline to the right.
    spread: np.ndarray  # The standard deviation of its voxels' positions.
    voxels: int


Positions = dict[int, Position]  # Of one mask's labels, by their values.


def positions_in(mask: np.ndarray, scan: np.ndarray, spacing: Sequence[float]) -> Positions:
    """Both arrays are (depth, height, width). The midline is the body's, wherever that lies."""
    strides = [math.ceil(size / _MOST_SAMPLES) for size in mask.shape]
    sampled = tuple(slice(None, None, stride) for stride in strides)
    mask, scan, sides = mask[sampled], scan[sampled], np.multiply(spacing, strides)
    in_body = (scan >= (float(scan.min()) + scan.mean(dtype=float)) / 2).sum(axis=(0, 1))
    midline = np.average(np.arange(mask.shape[2]), weights=in_body)
    points, values = (np.argwhere(mask) - (0, 0, midline)) * sides, mask[mask != 0]
    positions = {}
    for value in np.unique(values).tolist():
        own = points[values == value]
        # A label that is one voxel thick still has a width.
        positions[value] = Position(
            own.mean(axis=0), np.hypot(own.std(axis=0), sides / 2), len(own)
        )
    return positions


def keeps_to_one_side(label: int, masks: Sequence[Positions]) -> bool:
    found = [mask[label] for mask in masks if label in mask]
    offsets = np.array([each.centre[2] / each.spread[2] for each in found])
    return bool(found) and any(np.mean(side * offsets > _OFF_MIDLINE) >= _USUAL for side in (-1, 1))


def _asymmetry(left: int, right: int, masks: Sequence[Positions]) -> float:
    """How far two labels are from being mirror images. Twins stay below 1."""
    pairs = [(mask[left], mask[right]) for mask in masks if left in mask and right in mask]
    if not pairs:
        return math.inf
    gaps = np.array([other.centre - one.centre for one, other in pairs])
    spreads = np.array([one.spread + other.spread for one, other in pairs])
    if np.mean(gaps[:, 2] > _OFF_MIDLINE * spreads[:, 2]) < _USUAL:
        return math.inf
    off_level = np.linalg.norm(np.median(gaps / spreads, axis=0)[:2])
    sums = [one.centre[2] + other.centre[2] for one, other in pairs]
    off_midline = np.median(sums) / np.median(gaps[:, 2])
    unlike = np.median([math.log(one.voxels / other.voxels, _SIZE_RATIO) for one, other in pairs])
    return float(np.linalg.norm([off_level, off_midline, unlike]))


def twins_by_position(labels: Sequence[int], masks: Sequence[Positions]) -> list[tuple[int, int]]:
    """Return (left, right) pairs. Among neighbours such as ribs, the most alike pair up first."""
    twins, paired = [], set[int]()
    candidates = sorted((_asymmetry(*pair, masks), pair) for pair in permutations(labels, 2))
    for asymmetry, pair in candidates:
        if asymmetry < 1 and paired.isdisjoint(pair):
            twins.append(pair)
            paired.update(pair)
    return twins
