"""Pairs whose two images do not show the same anatomy in the same place."""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from unet3d.data.preparation.cache import CachedCase
from unet3d.evaluation.scans import shrunk
from unet3d.structs import SOURCE, VALID, Finding

_GRID = (48, 64, 64)
_BINS = 16
_REACH = 0.25  # Of each side.
_LEAST_OVERLAP = 0.25
_LEAST_GAIN = 1.1
_LEAST_SHIFT_MM = 4
_LEAST_INFORMATION = 0.05
_FIX = "Register the two, or leave the pair out: the model would learn the mismatch"


def _binned(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Into bins of equal counts, so that no window or scale matters."""
    edges = np.quantile(values[valid], np.linspace(0, 1, _BINS + 1)[1:-1])
    return np.searchsorted(edges, values)


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def best_shift(
    scan: np.ndarray, source: np.ndarray, valid: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """In voxels, with the normalised mutual information (Studholme et al., 1999) at 0 and there.

    That is less 1, so that unrelated images give about 0.
    """
    scan, source = _binned(scan, valid), _binned(source, valid)

    @cache
    def information(*shift: int) -> float:
        here = tuple(slice(max(n, 0), min(n, 0) or None) for n in shift)
        there = tuple(slice(max(-n, 0), min(-n, 0) or None) for n in shift)
        both = (scan[here] * _BINS + source[there])[valid[here] & valid[there]]
        if both.size < valid.sum() / 2:
            return 0.0
        joint = np.bincount(both, minlength=_BINS**2).reshape(_BINS, _BINS)
        return (_entropy(joint.sum(0)) + _entropy(joint.sum(1))) / (_entropy(joint) or np.inf) - 1

    shift = [0, 0, 0]
    for axis in (2, 1, 0) * 2:
        reach = int(_REACH * scan.shape[axis])
        steps = sorted(range(-reach, reach + 1), key=abs)
        shift[axis] = max(steps, key=lambda n: information(*shift[:axis], n, *shift[axis + 1 :]))
    return np.array(shift), information(0, 0, 0), information(*shift)


def misaligned(cases: Mapping[str, CachedCase]) -> Iterator[Finding]:
    for case in (each for each in cases.values() if VALID in each.images):
        scan, source, valid = (shrunk(case.load(image=n)[0], _GRID) for n in (None, SOURCE, VALID))
        if (share := (valid > 0.99).mean()) < _LEAST_OVERLAP:
            found = f"and its source are both present in only {share:.0%} of the model's grid"
            fix = "Check their headers, or choose a smaller data.shape"
            yield Finding("small-overlap", case.source, found, fix, fatal=False)
            continue
        shift, before, after = best_shift(scan, source, valid > 0.99)
        distance = np.linalg.norm(shift * np.multiply(case.spacing, case.shape()) / scan.shape)
        if after < _LEAST_INFORMATION:
            found = "has little in common with its source, which may be turned or another patient's"
            yield Finding("misaligned", case.source, found, _FIX, fatal=False)
        elif distance >= _LEAST_SHIFT_MM and after > _LEAST_GAIN * before:
            found = f"matches its source best when that is moved by {distance:.0f} mm"
            yield Finding("misaligned", case.source, found, _FIX, fatal=False)
