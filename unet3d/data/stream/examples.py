"""The endless stream of training examples.

The example at a position depends on the seed alone. A step takes the next
`world_size * batch_size * accumulation` positions, so every rank always has a full batch and a
resumed run needs nothing but its position.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.augment import Augmentation, Transform
from unet3d.data.stream.patches import Patch, Preference, label_anchors
from unet3d.data.stream.sides import Mirror
from unet3d.data.vocabulary import class_index, label_indices
from unet3d.runtime.placement import Placement
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import LABELLED, MASK, VALID, Batch, Kind, Tensors, Vocabulary

_UNMIRRORED = Mirror({}, {})
_AIR_BELOW = -0.85  # A patch whose mean is below this holds next to no tissue.
_AIR_KEPT = 0.15  # The share of such patches that is kept, so that air is learnt too.
_LEAST_LABELLED = 0.5  # Of the examples.


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return numpy_generator(seed, "order", epoch).permutation(count)


def _example(
    case: CachedCase,
    vocabulary: Vocabulary,
    transform: Transform,
    patch: Patch | None,
    mirror: Mirror,
    with_voxels: bool = True,
) -> Batch:
    """A batch of one, with each input that the condition reads treated as its kind demands."""
    spans = patch.spans if patch else ()
    of_image, of_mask = (patch.finish, patch.finish) if patch else (transform, transform.of_mask)

    def image(name: str | None) -> Tensor:
        return of_image(torch.from_numpy(case.load(spans, name)))

    def label_map(name: str) -> Tensor:
        if (mask := case.load_mask(spans)) is None:
            return torch.zeros(1, *(patch.shape if patch else case.shape()), dtype=torch.uint8)
        return of_mask(torch.from_numpy(label_indices(mirror.of_mask(mask), vocabulary)))

    def category(name: str) -> Tensor:
        index = class_index(case.metadata[name], vocabulary)
        return torch.tensor(mirror.classes.get(index, index))

    def number(name: str) -> Tensor:
        return torch.tensor(case.metadata[name])

    loaders = {
        Kind.IMAGE: image,
        Kind.LABEL_MAP: label_map,
        Kind.CLASS: category,
        Kind.NUMBER: number,
    }
    images: Tensors = {}
    metadata = {"box": patch.box[None]} if patch else {}
    for name, kind in vocabulary.reads.items():
        (images if Kind(kind).is_spatial else metadata)[name] = loaders[kind](name)[None]
    if VALID in case.images:
        images[VALID] = image(VALID)[None]
    if MASK in images:
        metadata[LABELLED] = torch.tensor([MASK in case.images])
    precomputed = None
    if case.precomputed_path:
        precomputed = torch.from_numpy(case.load_precomputed(transform.flip))[None]
    voxels = image(None) if with_voxels else torch.empty(0)
    return Batch(voxels[None], (case.name,), (0,), images, metadata, precomputed)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]


def collate(batches: Sequence[Tensors]) -> Tensors:
    return {name: _join([batch[name] for batch in batches]) for name in batches[0]}


def plain_batch(
    case: CachedCase, vocabulary: Vocabulary, patch: Sequence[int] | None = None, draw: int = 0
) -> Batch:
    """One case with no augmentation, or a patch of it that depends on `draw` alone."""
    rng = numpy_generator("plain", case.name, draw)
    part = Patch.draw(case.shape(), patch, Transform(), rng) if patch else None
    return _example(case, vocabulary, Transform(), part, _UNMIRRORED)


def with_labelled_repeated(cases: Sequence[CachedCase]) -> list[CachedCase]:
    """Repeat labelled cases until they are half of the examples, so that most steps have one."""
    labelled = [case for case in cases if MASK in case.images]
    wanted = (len(cases) - len(labelled)) * _LEAST_LABELLED / (1 - _LEAST_LABELLED)
    return [*cases, *labelled * (math.ceil(wanted / len(labelled)) - 1)]


@dataclass(frozen=True)
class ExampleStream(Dataset[Batch]):
    cases: Sequence[CachedCase]
    augmentation: Augmentation
    seed: int
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    patch: Sequence[int] | None = None
    reads_voxels: bool = True  # False if cached latents replace the voxels.
    mirror: Mirror = _UNMIRRORED
    prefers: Preference = "anything"

    def case_at(self, position: int) -> CachedCase:
        epoch, offset = divmod(position, len(self.cases))
        return self.cases[_epoch_order(self.seed, epoch, len(self.cases))[offset]]

    def _patch_of(
        self, case: CachedCase, transform: Transform, rng: np.random.Generator
    ) -> Patch | None:
        if self.patch and self.prefers == "labels":
            anchors = label_anchors(case.images[MASK], max(self.vocabulary.labels.values()))
            anchor = rng.choice(anchors) if len(anchors) else None
            return Patch.draw(case.shape(), self.patch, transform, rng, anchor)
        while self.patch:
            part = Patch.draw(case.shape(), self.patch, transform, rng)
            is_unwanted = self.prefers == "body" and case.load(part.spans).mean() < _AIR_BELOW
            if not is_unwanted or rng.random() < _AIR_KEPT:
                return part
        return None

    def plain(self, case: CachedCase, draw: int) -> Batch:
        """Return an example with no augmentation, which depends on `draw` alone."""
        if self.prefers != "labels":
            return plain_batch(case, self.vocabulary, self.patch, draw)
        part = self._patch_of(case, Transform(), numpy_generator("plain", case.name, draw))
        return _example(case, self.vocabulary, Transform(), part, _UNMIRRORED)

    def _at(self, position: int) -> Batch:
        case, rng = self.case_at(position), numpy_generator(self.seed, "augment", position)
        transform = self.augmentation.draw(rng)
        part = self._patch_of(case, transform, rng)
        # Such a model draws one label, which must not become its twin.
        mirror = self.mirror if transform.flip and self.prefers != "labels" else _UNMIRRORED
        example = _example(case, self.vocabulary, transform, part, mirror, self.reads_voxels)
        if self.augmentation.tell_model:
            example.metadata["augmentation"] = transform.vector()[None]
        return example

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        examples = list(map(self._at, positions))
        precomputed = [each.precomputed for each in examples if each.precomputed is not None]
        return Batch(
            _join([example.voxels for example in examples]),
            tuple(example.names[0] for example in examples),
            tuple(positions),
            collate([example.images for example in examples]),
            collate([example.metadata for example in examples]),
            _join(precomputed) if precomputed else None,
        )


def rank_positions(start: int, batch_size: int, placement: Placement) -> Iterator[range]:
    """The positions of this rank's batches, from `start` on."""
    stride = batch_size * placement.world_size
    for first in itertools.count(start + batch_size * placement.rank, stride):
        yield range(first, first + batch_size)
