"""Choose a patch of a volume, so that only that part is read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.data.stream.augment import Transform

# Corners are drawn this far beyond the volume and moved back, or its rim would seldom be seen.
_OVERSHOOT = 0.25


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
    ) -> "Patch":
        sizes = np.clip(np.rint(np.divide(shape, transform.zoom)), 1, volume).astype(int)
        room = np.array(volume) - sizes
        corner = rng.uniform(-_OVERSHOOT * sizes, room + _OVERSHOOT * sizes).round().clip(0, room)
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
