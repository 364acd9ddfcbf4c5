"""What anyone could do with a source image and no model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import interpolate, ndimage

_WIDTHS = (0, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.85, 1, 1.25, 1.5, 2, 3)  # In voxels.


@dataclass(frozen=True)
class Pair:
    """A held-out scan and its source. Each array is (depth, height, width), in its own unit."""

    name: str
    patient: str
    scan: np.ndarray
    body: np.ndarray  # Where errors count.
    source: np.ndarray
    slice_centres: np.ndarray | None = None  # Of a source of thick slices, among the scan's.


Baseline = Callable[[Pair], np.ndarray]


def cubic_interpolation(pair: Pair) -> np.ndarray:
    centres = pair.slice_centres
    if centres is None or len(centres) < 2:
        return np.broadcast_to(pair.source, pair.scan.shape)
    wanted = np.arange(len(pair.scan)).clip(centres[0], centres[-1])
    return interpolate.CubicSpline(centres, pair.source)(wanted)


def best_gaussian_filter(pairs: Sequence[Pair]) -> tuple[str, Baseline]:
    """Its widths are tuned on these very pairs, which favours it."""

    def blurred(pair: Pair, widths: Sequence[float]) -> np.ndarray:
        return ndimage.gaussian_filter(pair.source.astype(np.float32), widths, mode="nearest")

    def error(widths: Sequence[float]) -> float:
        return float(np.mean([np.abs(blurred(p, widths) - p.scan)[p.body].mean() for p in pairs]))

    best = min(((width,) * 3 for width in _WIDTHS), key=error)
    best = min(((width, best[1], best[1]) for width in _WIDTHS), key=error)
    best = min(((best[0], width, width) for width in _WIDTHS), key=error)
    title = f"Gaussian filter ({best[1]:g} voxels, {best[0]:g} in depth)"
    return title, lambda pair: blurred(pair, best)


def one_value(pairs: Sequence[Pair], air: float, unit: str) -> tuple[str, Baseline]:
    """The median of these very bodies, which no other one value beats."""
    value = float(np.median(np.concatenate([pair.scan[pair.body][::7] for pair in pairs])))
    return f"One value ({value:.0f} {unit})", lambda pair: np.where(pair.body, value, air)
