"""From the positions of a series' slices to an even grid."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from unet3d.data.findings import UnusableError

SAME_POSITION_MM = 1e-3
_GAP_TOLERANCE = 0.1
_SKIPPED = 1.4  # A gap this many times another has room for a slice.
_SHORTEST_RUN = 3  # Fewer wide gaps in a row are lost slices, and no change of thickness.
_MOST_GROWTH = 4


def uneven(subject: object, found: str) -> UnusableError:
    return UnusableError("uneven-slices", subject, found, "Export the whole series again")


@dataclass(frozen=True)
class Stack:
    """An even grid through slices that are ordered by height."""

    step: np.ndarray  # Taken as it is, so that a gantry tilt stays in the affine.
    places: np.ndarray  # Of the slices by their headers, in steps from the first.
    is_even: bool

    def resampled(self, slices: np.ndarray) -> np.ndarray:
        """Interpolated linearly between the two nearest."""
        if self.is_even:
            return slices
        even = np.empty((round(self.places[-1]) + 1, *slices.shape[1:]), slices.dtype)
        for index, place in enumerate(np.interp(range(len(even)), self.places, range(len(slices)))):
            below = min(int(place), len(slices) - 2)
            share = place - below
            mixed = (1 - share) * slices[below] + share * slices[below + 1]
            even[index] = mixed if slices.dtype.kind == "f" else np.rint(mixed)
        return even


def _is_even(heights: np.ndarray, numbers: list[int | None]) -> bool:
    """But for a scanner's jitter, or the rounding of positions to whole or tenths of mm."""
    gaps, line = np.diff(heights), np.linspace(heights[0], heights[-1], len(heights))
    units = (unit for unit in (1, 0.1) if np.abs(gaps / unit - np.rint(gaps / unit)).max() < 1e-3)
    allowed = max(_GAP_TOLERANCE * gaps.mean(), next(units, 0))
    # Rounding can double a gap, as a lost slice does, but it does so often and skips no number.
    doubled = np.count_nonzero(gaps > 1.75 * gaps.min())
    is_whole = None not in numbers and (np.abs(np.diff(np.array(numbers))) == 1).all()
    return (
        bool(not doubled or (is_whole and doubled >= _SHORTEST_RUN))
        and np.abs(heights - line).max() <= allowed
    )


def _lost_after(gaps: np.ndarray, numbers: list[int | None]) -> int | None:
    """The place of a gap that a missing slice has left, if there is one."""
    if None not in numbers:
        jumps = np.diff(np.array(numbers))
        if (jumps > 0).all() or (jumps < 0).all():
            skips = (np.abs(jumps) > np.abs(jumps).min()) & (gaps > _SKIPPED * gaps.min())
            if skips.any():
                return int(skips.argmax())
    changes = np.cumsum([False, *(np.abs(np.diff(gaps)) > _GAP_TOLERANCE * gaps[1:])])
    runs = [[*run] for _, run in groupby(range(len(gaps)), changes.__getitem__)]
    lasting = [run for run in runs if len(run) >= _SHORTEST_RUN] or [[int(gaps.argmin())]]
    for run in runs:
        before = [gaps[each[-1]] for each in lasting if each[-1] < run[0]][-1:]
        after = [gaps[each[0]] for each in lasting if each[0] > run[-1]][:1]
        is_inner = 0 < run[0] <= run[-1] < len(gaps) - 1
        beside = [gaps[run[0] - 1], gaps[run[-1] + 1]] if is_inner else []
        usual = min(max(each, default=np.inf) for each in (before + after, beside))
        if run not in lasting and gaps[run[0]] > _SKIPPED * usual:
            return run[0]
    return None


def stack_of(
    subject: object, positions: np.ndarray, heights: np.ndarray, numbers: list[int | None]
) -> Stack:
    """Fit an even grid to the slices' positions. Their instance `numbers` reveal a lost slice."""
    gaps, span, count = np.diff(heights), heights[-1] - heights[0], len(heights)
    if gaps.min() < SAME_POSITION_MM:
        found = f"has several slices at {heights[gaps.argmin()]:g} mm, which no tag tells apart"
        raise uneven(subject, found)
    shares, steps = (heights - heights[0]) / span, count - 1
    off_line = np.abs(positions - positions[0] - np.outer(shares, positions[-1] - positions[0]))
    if off_line.max() > max(np.median(gaps) / 2, 1):
        raise uneven(subject, f"has slices up to {off_line.max():.3g} mm to the side of the others")
    if _is_even(heights, numbers):
        return Stack((positions[-1] - positions[0]) / steps, shares * steps, is_even=True)
    if (lost := _lost_after(gaps, numbers)) is not None:
        raise uneven(
            subject,
            f"has a gap of {gaps[lost]:.3g} mm after the slice at {heights[lost]:g} mm, where the "
            f"usual gap is {np.median(gaps):.3g} mm, so a slice is missing",
        )
    # The thinnest slices set the step, and not one narrow gap where two slabs meet.
    finest = np.sort(gaps)[min(_SHORTEST_RUN - 1, steps - 1)]
    steps = min(round(span / finest), _MOST_GROWTH * steps)
    return Stack((positions[-1] - positions[0]) / steps, shares * steps, is_even=False)
