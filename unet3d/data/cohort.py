"""A cohort that is ready to train on, and its record in the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unet3d.data.cache import CachedCase
from unet3d.data.preprocess import Preprocessing
from unet3d.data.vocabulary import knows_class
from unet3d.errors import InputError, bullet_list
from unet3d.runtime.formats import read_record, write_record
from unet3d.structs import Geometry, Vocabulary

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Cohort:
    training: Sequence[CachedCase]
    validation: Sequence[CachedCase]
    skipped: Sequence[str] = ()  # The findings of the cases that were left out.
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    crop_label: int | None = None

    def geometry(self, settings: Preprocessing) -> Geometry:
        """Resized scans differ in spacing; samples get the training cases' median."""
        depth, height, width = np.median([each.spacing for each in self.training], axis=0).tolist()
        return Geometry(settings.shape, (depth, height, width), settings.window)

    def examples(self, cases: Sequence[CachedCase]) -> list[CachedCase]:
        """Those that the model can be told about: a held-out class may be unknown to it."""
        vocabulary = self.vocabulary
        return [c for c in cases if not vocabulary.classes or knows_class(c.category, vocabulary)]

    def digests(self) -> dict[str, dict[str, str]]:
        sides = {"training": self.training, "validation": self.validation}
        return {side: {c.name: c.digest for c in cases} for side, cases in sides.items()}


def write_split(path: Path, cohort: Cohort) -> None:
    write_record(path, FORMAT_VERSION, {**cohort.digests(), "skipped": list(cohort.skipped)})


def read_split(path: Path) -> dict[str, dict[str, str]]:
    """Case names and digests, by side."""
    record = read_record(path, FORMAT_VERSION)
    return {side: record[side] for side in ("training", "validation")}


def cohort_changes(split: dict[str, dict[str, str]], cases: Sequence[CachedCase]) -> list[str]:
    digests = {cached.name: cached.digest for cached in cases}
    return [
        f"{name} has changed" if name in digests else f"{name} is missing"
        for side in split.values()
        for name, digest in side.items()
        if digests.get(name) != digest
    ]


def restore_cohort(split: dict[str, dict[str, str]], cases: Sequence[CachedCase]) -> Cohort:
    """The cohort that a run began with, in its order. It must still be there, unchanged."""
    by_name = {cached.name: cached for cached in cases}
    if differences := cohort_changes(split, cases):
        raise InputError(
            f"Cannot resume: the data differs from the run's.\n{bullet_list(differences)}\n"
            "Restore these files, or start a new run.dir with train.init_from set to this run."
        )
    training, validation = ([by_name[name] for name in side] for side in split.values())
    return Cohort(training, validation)
