"""Labels and classes that belong to one side of the body, and what a left-right flip does to them.

Twins, such as the kidneys, trade labels in a flip. Anything else that keeps to one side, such as
the liver, has no mirror image, so its scans are not flipped.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unet3d.data.stream.positions import Positions, keeps_to_one_side, twins_by_position

Twins = Sequence[Sequence[str]]  # Pairs of names, the left one first.

_PAIRS = (("left", "right"), ("l", "r"), ("lt", "rt"), ("lft", "rgt"), ("lh", "rh"))
_SIDES = {word: side for pair in _PAIRS for side, word in enumerate(pair)}
_SHORTEST_STEM = 3
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


Reading = tuple[tuple[str, ...], int]  # A name's other words, and its side.


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(name)]


def _readings(name: str) -> Iterator[tuple[Reading, bool]]:
    """Each way to find a side in the name, and whether it is one even with no twin to show it."""
    words = _words(name)
    for at, word in enumerate(words):
        others, before_number = (
            words[:at] + words[at + 1 :],
            "".join(words[at + 1 : at + 2]).isdecimal(),
        )
        if word in _SIDES and (len(word) > 1 or not "".join(others).isdecimal()):
            # An L before a number is most often a lumbar vertebra.
            yield (tuple(sorted(others)), _SIDES[word]), len(word) > 1 or not before_number
        for side in ("left", "right", "l", "r"):  # As in leftlung and PAROTIDL.
            for rest in {word.removeprefix(side), word.removesuffix(side)} - {word}:
                if len(rest) >= _SHORTEST_STEM:
                    is_sure = len(side) > 1 and len(words) == 1
                    yield (tuple(sorted([*others, rest])), _SIDES[side]), is_sure


def _sides_by_name(names: Iterable[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The (left, right) pairs among the names, and the names of one side that have no twin."""
    readings = {name: dict(_readings(name)) for name in names}
    by_reading = {reading: name for name, each in readings.items() for reading in each}
    pairs, paired = [], set[str]()
    for (words, side), left in by_reading.items():
        right = by_reading.get((words, 1), left)
        if side == 0 and left != right and not {left, right} & paired:
            pairs.append((left, right))
            paired |= {left, right}
    return pairs, [
        name for name, each in readings.items() if any(each.values()) and name not in paired
    ]


def find_sides(
    labels: Mapping[str, int], classes: Sequence[str], masks: Sequence[Positions]
) -> tuple[list[list[str]], list[str]]:
    """Return the twins and the one-sided names, by what they say and by where the labels lie."""
    (pairs, alone), of_classes = _sides_by_name(labels), _sides_by_name(classes)
    paired = {name for pair in pairs for name in pair}
    rest = {value: name for name, value in labels.items() if value and name not in paired}
    unnamed = [value for value, name in rest.items() if name not in alone]
    for left, right in twins_by_position(unnamed, masks):
        pairs.append((rest.pop(left), rest.pop(right)))
    one_sided = [
        name for value, name in rest.items() if name in alone or keeps_to_one_side(value, masks)
    ]
    return [list(pair) for pair in pairs + of_classes[0]], one_sided + of_classes[1]


def _swaps(twins: Twins, numbers: Mapping[str, int]) -> dict[int, int]:
    pairs = [pair for pair in twins if numbers.keys() >= set(pair)]
    return {numbers[one]: numbers[other] for pair in pairs for one, other in (pair, pair[::-1])}


@dataclass(frozen=True)
class Mirror:
    """What a mask's values, and a class's place in the vocabulary, become under a flip."""

    labels: dict[int, int]
    classes: dict[int, int]

    @classmethod
    def of(cls, twins: Twins, labels: Mapping[str, int], classes: Sequence[str] = ()) -> "Mirror":
        places = {name: at for at, name in enumerate(classes)}
        return cls(_swaps(twins, labels), _swaps(twins, places))

    def of_mask(self, mask: np.ndarray) -> np.ndarray:
        if not self.labels:
            return mask
        table = np.arange(2**16, dtype=np.uint16)
        table[list(self.labels)] = list(self.labels.values())
        return table[mask]
