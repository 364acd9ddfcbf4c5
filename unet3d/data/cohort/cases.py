"""A cohort that is ready to train on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.vocabulary import knows_class, names_of
from unet3d.structs import Geometry, Kind, Vocabulary


@dataclass(frozen=True)
class Cohort:
    training: Sequence[CachedCase]
    validation: Sequence[CachedCase]
    skipped: Sequence[str] = ()  # The findings of the cases that were left out.
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    crop_label: int | None = None
    label_names: dict[str, int] = field(default_factory=dict)  # Unused labels too.
    patients: dict[str, str] = field(default_factory=dict)  # By case. Duplicates share one.
    structures: list[str] | None = None  # The labels, if the masks themselves name them.
    twins: list[list[str]] = field(default_factory=list)  # The names that a flip swaps.
    one_sided: list[str] = field(default_factory=list)  # The names that rule flips out.

    @property
    def real_training(self) -> list[CachedCase]:
        """The training cases without any samples. Held-out cases are always real."""
        return [case for case in self.training if not case.is_generated]

    def geometry(self, settings: Preprocessing) -> Geometry:
        """Resized scans differ in spacing; samples get the training cases' median."""
        depth, height, width = np.median([each.spacing for each in self.training], axis=0).tolist()
        return Geometry(settings.shape, (depth, height, width), settings.window, settings.modality)

    def examples(self, cases: Sequence[CachedCase]) -> list[CachedCase]:
        """Return the cases that the model can take. A held-out case's class may be new to it."""
        vocabulary = self.vocabulary
        names = names_of(Kind.CLASS, vocabulary.reads)
        return [c for c in cases if all(knows_class(c.metadata[n], vocabulary) for n in names)]

    def digests(self) -> dict[str, dict[str, str]]:
        sides = {"training": self.training, "validation": self.validation}
        return {side: {c.name: c.digest for c in cases} for side, cases in sides.items()}
