"""The endless stream of training samples.

The sample at a position depends on the seed alone. A step takes the next
`world_size * batch_size * accumulation` positions, so every rank always has a full batch and a
resumed run needs nothing but its position.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unet3d.data.augment import Augmentation, Change
from unet3d.data.cache import CachedCase
from unet3d.data.vocabulary import class_index, label_indices
from unet3d.runtime.placement import Placement
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Batch, Condition, Vocabulary


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return numpy_generator(seed, "order", epoch).permutation(count)


def _example(case: CachedCase, change: Change, vocabulary: Vocabulary) -> tuple[Tensor, Condition]:
    condition = {}
    if vocabulary.labels and (mask := case.load_mask()) is not None:
        condition["mask"] = change.of_mask(torch.from_numpy(label_indices(mask, vocabulary)))
    if vocabulary.classes:
        condition["class"] = torch.tensor(class_index(case.category, vocabulary))
    return change(torch.from_numpy(case.load())), condition


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def collate(conditions: Sequence[Condition]) -> Condition:
    return {key: _stack([each[key] for each in conditions]) for key in conditions[0]}


def plain_batch(case: CachedCase, vocabulary: Vocabulary) -> Batch:
    """One case with no augmentation, for validation and evaluation."""
    voxels, condition = _example(case, Change(), vocabulary)
    return Batch(voxels[None], (case.name,), (0,), collate([condition]))


@dataclass(frozen=True)
class SampleStream(Dataset[Batch]):
    cases: Sequence[CachedCase]
    augmentation: Augmentation
    seed: int
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    def case_at(self, position: int) -> CachedCase:
        epoch, offset = divmod(position, len(self.cases))
        return self.cases[_epoch_order(self.seed, epoch, len(self.cases))[offset]]

    def _at(self, position: int) -> tuple[Tensor, Condition]:
        change = self.augmentation.draw(numpy_generator(self.seed, "augment", position))
        voxels, condition = _example(self.case_at(position), change, self.vocabulary)
        if self.augmentation.tell_model:
            condition["augmentation"] = change.labels()
        return voxels, condition

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        volumes, conditions = zip(*map(self._at, positions), strict=True)
        names = tuple(self.case_at(position).name for position in positions)
        return Batch(_stack(volumes), names, tuple(positions), collate(conditions))


def rank_positions(start: int, batch_size: int, placement: Placement) -> Iterator[range]:
    """The positions of this rank's batches, from `start` on."""
    stride = batch_size * placement.world_size
    for first in itertools.count(start + batch_size * placement.rank, stride):
        yield range(first, first + batch_size)
