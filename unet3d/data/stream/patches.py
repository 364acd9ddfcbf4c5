"""Choose a patch of a volume, so that only that part is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.data.geometry.components import edge_of, parts_in
from unet3d.data.stream.augment import Transform
from unet3d.runtime.seeding import numpy_generator

Preference = Literal["anything", "body", "labels"]  # What training patches should show.
_ANCHORS, _EDGE_SHARE = 1024, 0.7
# Corners are drawn this far beyond the volume and moved back, or its rim would seldom be seen.
_OVERSHOOT = 0.25


@lru_cache(maxsize=4096)
def label_anchors(mask_path: str, label: int) -> np.ndarray:
    """Return voxels for patches to hold, as (voxel, axis).

    Small structures get as many as large ones, and most lie on an edge, the hardest to draw.
    """
    rng, anchors = numpy_generator("anchors"), [np.empty((0, 3), np.int32)]
    structures = list(parts_in(np.load(mask_path)[0] == label, (0, 0, 0)))
    for box, whole in structures:
        for part, share in ((edge_of(whole), _EDGE_SHARE), (whole, 1 - _EDGE_SHARE)):
            chosen = rng.choice(
                np.argwhere(part), max(round(share * _ANCHORS / len(structures)), 1)
            )
            anchors.append(chosen + [span.start for span in box])
    return np.concatenate(anchors).astype(np.int32)


@dataclass(frozen=True)
class Patch:
    """A part of the cached volume, and what it becomes: zoomed to `shape`, and maybe flipped."""

    spans: tuple[slice, ...]
    shape: Sequence[int]
    flip: bool
    box: Tensor  # Its low and high edges in the transformed volume, which spans -1 to 1.

    @classmethod
    def draw(
        cls,
        volume: Sequence[int],
        shape: Sequence[int],
        transform: Transform,
        rng: np.random.Generator,
        anchor: np.ndarray | None = None,
    ) -> "Patch":
        """Draw a patch at random. With an `anchor`, it holds that voxel in its middle half."""
        sizes = np.clip(np.rint(np.divide(shape, transform.zoom)), 1, volume).astype(int)
        room = np.array(volume) - sizes
        if anchor is None:
            corner = rng.uniform(-_OVERSHOOT * sizes, room + _OVERSHOOT * sizes)
        else:
            corner = anchor - rng.uniform(0.25, 0.75, 3) * (sizes - 1)
        corner = corner.round().clip(0, room)
        edges = np.stack([corner, corner + sizes])
        box = (2 * edges / volume - 1) * shape / sizes
        if transform.flip:
            box[:, 2] = -box[::-1, 2]
        spans = tuple(slice(int(low), int(high)) for low, high in edges.T)
        return cls(spans, shape, transform.flip, torch.from_numpy(box).float())

    def finish(self, part: Tensor) -> Tensor:
        """From the voxels or labels within `spans`."""
        if list(part.shape[1:]) != list(self.shape):
            mode = "trilinear" if part.is_floating_point() else "nearest-exact"
            part = F.interpolate(part[None].float(), list(self.shape), mode=mode)[0].to(part.dtype)
        return part.flip(-1) if self.flip else part
