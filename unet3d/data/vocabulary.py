"""The labels and classes of a cohort, and their places among a model's inputs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from unet3d.data.preparation.cache import CachedCase
from unet3d.runtime.errors import InputError
from unet3d.structs import Kind, Vocabulary

_MOST_LABELS = 256
IGNORE = "ignore"  # nnU-Net's name for the voxels that nobody has annotated.


def names_of(kind: Kind, reads: Mapping[str, Kind]) -> list[str]:
    return [name for name in reads if reads[name] == kind]


def show_labels(labels: Mapping[str, object]) -> str:
    return ", ".join(f"{value} ({name})" for name, value in labels.items())


def label_named(name: str, labels: Mapping[str, int]) -> int | None:
    return {each.casefold(): value for each, value in labels.items()}.get(name.casefold())


def distinct_names(labels: Iterable[tuple[str, int]]) -> dict[str, int]:
    """A name that an earlier label has taken gets its value added, so that no label is lost."""
    distinct: dict[str, int] = {}
    for name, value in labels:
        while name.casefold() in map(str.casefold, distinct):
            name = f"{name}_{value}"
        distinct[name] = value
    return distinct


def name_labels(cases: Sequence[CachedCase], named: Mapping[str, int]) -> dict[str, int]:
    """Every label in these cases' masks, by rising value."""
    present = {0} | {value for case in cases for value in case.label_values}
    names = {value: name for name, value in named.items()} | {0: "background"}
    return distinct_names((names.get(value, f"label_{value}"), value) for value in sorted(present))


def _choose(found: dict[str, int], wanted: Sequence[str] | None) -> dict[str, int]:
    if wanted is None:
        return found
    spellings = {f"label_{value}": value for value in found.values()}
    spellings |= {
        key: value for name, value in found.items() for key in (name.casefold(), str(value))
    }
    for each in wanted:
        if each.casefold() not in spellings:
            raise InputError(
                f"data.labels: no training mask holds {each!r}. They hold {show_labels(found)}."
            )
    chosen = {0, *(spellings[each.casefold()] for each in wanted)}
    return {name: value for name, value in found.items() if value in chosen}


def find_vocabulary(
    training: Sequence[CachedCase],
    others: Sequence[CachedCase],
    reads: Mapping[str, Kind],
    named: Mapping[str, int],
    wanted: Sequence[str] | None,
) -> Vocabulary:
    """Collect the labels and classes that the training cases show."""
    values = (str(c.metadata[name]) for name in names_of(Kind.CLASS, reads) for c in training[::-1])
    spellings = {value.casefold(): value for value in values}
    classes = [spellings[key] for key in sorted(spellings)]
    if not names_of(Kind.LABEL_MAP, reads):
        return Vocabulary(classes=classes, reads=dict(reads))
    labels = _choose(name_labels(training, named), wanted)
    if not 2 <= len(labels) <= _MOST_LABELS:
        raise InputError(
            f"The training masks hold {len(labels) - 1} labels besides the background. Give them "
            f"1 to {_MOST_LABELS - 1}, or choose some with data.labels."
        )
    seen = {value for case in (*training, *others) for value in case.label_values}
    ignored = sorted(seen - set(labels.values())) if wanted else []
    masks = [case.label_values for case in training if case.label_values]
    always = [value for value in labels.values() if value and all(value in each for each in masks)]
    return Vocabulary(labels, ignored, classes, dict(reads), always)


def require_known(subject: object, values: Iterable[int], vocabulary: Vocabulary) -> None:
    if unknown := sorted(set(values) - {*vocabulary.labels.values(), *vocabulary.ignored}):
        raise InputError(
            f"{subject} holds the unknown labels {unknown[:10]}. The model was trained with "
            f"{show_labels(vocabulary.labels)}. Renumber the mask."
        )


def label_indices(mask: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    table = np.zeros(2**16, np.uint8)
    table[list(vocabulary.labels.values())] = range(len(vocabulary.labels))
    return table[mask]


def knows_class(name: object, vocabulary: Vocabulary) -> bool:
    return str(name).casefold() in map(str.casefold, vocabulary.classes)


def class_index(name: object, vocabulary: Vocabulary) -> int:
    if not knows_class(name, vocabulary):
        known = ", ".join(vocabulary.classes)
        raise InputError(f"The class {name!r} is unknown. The model was trained with: {known}.")
    return [each.casefold() for each in vocabulary.classes].index(str(name).casefold())
