"""Find the part of a sample that the model drew, so that no invented air stands for a body."""

import numpy as np
from scipy import ndimage

from unet3d.data.geometry.components import Spans


def _box_within(inside: np.ndarray) -> np.ndarray:
    """Return a large box of true voxels, as (axis, start or stop). It may be empty."""
    spans = ndimage.find_objects(inside.astype(np.uint8), 1)[0] or (slice(0, 0),) * 3
    box = np.array([[span.start, span.stop] for span in spans])
    # Only in a tilted scan does this box hold false voxels. Its worst face then goes, in turn.
    while (part := inside[_spans(box)]).size:
        shares = [np.moveaxis(part, axis, 0)[end].mean() for axis in range(3) for end in (0, -1)]
        if min(shares) == 1:
            break
        axis, is_stop = divmod(int(np.argmin(shares)), 2)
        box[axis, is_stop] += -1 if is_stop else 1
    return box


def _spans(box: np.ndarray) -> Spans:
    return tuple(slice(start, stop) for start, stop in box.tolist())


def drawn_part(covered: np.ndarray, undrawn: np.ndarray) -> Spans:
    """Return a box that holds no `undrawn` voxel, and is cut only on the sides that have some.

    `covered` marks the model's field of view, and `undrawn` what lies beyond it and may not be air.
    """
    box = _box_within(covered)
    for axis, size in enumerate(covered.shape):
        for is_stop, edge in enumerate((0, size)):
            grown = box.copy()
            grown[axis, is_stop] = edge
            if not undrawn[_spans(grown)].any():
                box = grown
    return _spans(box)
