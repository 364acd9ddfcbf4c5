"""The endless stream of training samples.

The sample at a position depends on the seed alone. A step takes the next
`world_size * batch_size * accumulation` positions, so every rank always has a full batch and a
resumed run needs nothing but its position.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import Dataset

from unet3d.data.augment import Augmentation
from unet3d.data.cache import CachedCase
from unet3d.runtime.placement import Placement
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Batch


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return numpy_generator(seed, "order", epoch).permutation(count)


@dataclass(frozen=True)
class SampleStream(Dataset[Batch]):
    cases: Sequence[CachedCase]
    augmentation: Augmentation
    seed: int

    def case_at(self, position: int) -> CachedCase:
        epoch, offset = divmod(position, len(self.cases))
        return self.cases[_epoch_order(self.seed, epoch, len(self.cases))[offset]]

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        cases = [self.case_at(position) for position in positions]
        changes = [
            self.augmentation.draw(numpy_generator(self.seed, "augment", at)) for at in positions
        ]
        volumes = [
            change(torch.from_numpy(case.load()))
            for case, change in zip(cases, changes, strict=True)
        ]
        condition = {}
        if self.augmentation.tell_model:
            condition["augmentation"] = torch.stack([change.labels() for change in changes])
        names = tuple(cached.name for cached in cases)
        voxels = torch.stack(volumes) if len(volumes) > 1 else volumes[0][None]
        return Batch(voxels, names, tuple(positions), condition)


def plain_batch(case: CachedCase) -> Batch:
    """One case with no augmentation, for validation and evaluation."""
    return Batch(torch.from_numpy(case.load())[None], (case.name,), (0,))


def rank_positions(start: int, batch_size: int, placement: Placement) -> Iterator[range]:
    """The positions of this rank's batches, from `start` on."""
    stride = batch_size * placement.world_size
    for first in itertools.count(start + batch_size * placement.rank, stride):
        yield range(first, first + batch_size)
