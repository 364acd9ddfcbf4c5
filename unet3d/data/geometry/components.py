"""The connected parts of a mask, and their edges and boxes."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

Spans = tuple[slice, ...]  # Of depth, height and width.
FEWEST_VOXELS = 8  # A smaller speck is more likely a slip of the pen than a structure.


def grown(mask: np.ndarray, voxels: Sequence[int]) -> np.ndarray:
    return ndimage.maximum_filter(mask, [2 * each + 1 for each in voxels], mode="constant")


def edge_of(part: np.ndarray) -> np.ndarray:
    """Return the part's outermost voxels in each slice."""
    return part & grown(~np.pad(part, 1), (0, 1, 1))[1:-1, 1:-1, 1:-1]


def widened(spans: Spans, margins: Sequence[int], shape: Sequence[int]) -> Spans:
    sides = zip(spans, margins, shape, strict=True)
    return tuple(slice(max(s.start - more, 0), min(s.stop + more, n)) for s, more, n in sides)


def parts_in(mask: np.ndarray, margins: Sequence[int]) -> Iterator[tuple[Spans, np.ndarray]]:
    """Yield a box around each connected part, and that part's voxels within the box."""
    numbers, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    for number, spans in enumerate(ndimage.find_objects(numbers), start=1):
        box = widened(spans, margins, mask.shape)
        if (part := numbers[box] == number).sum() >= FEWEST_VOXELS:
            yield box, part
