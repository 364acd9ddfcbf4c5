"""Sort slices into the stacks that each make one volume, whatever folders they lie in."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unet3d.data.formats.dicom.attributes import DIMENSIONS, LOOSE, ORDINALS, Quantity
from unet3d.data.formats.dicom.files import open_dataset, parsing
from unet3d.data.formats.dicom.headers import Frame, Header
from unet3d.data.preparation.checks import FEWEST_SLICES
from unet3d.runtime.errors import InputError

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class Slice:
    file: Path
    header: Header
    index: int

    @property
    def frame(self) -> Frame:
        return self.header.frames[self.index]

    @property
    def quantity(self) -> Quantity:
        return Quantity(self.frame.quantity)

    def turn(self) -> tuple[int, int]:
        return self.header.number or 0, self.index

    @cached_property
    def height(self) -> float:
        a, b, c, d, e, f = self.frame.orientation or [0] * 6
        x, y, z = self.frame.position or [0] * 3
        return round(x * (b * f - c * e) + y * (c * d - a * f) + z * (a * e - b * d), 2)


def _passes(slices: list[Slice]) -> int:
    """How often the most repeated position occurs."""
    return max(Counter(each.height for each in slices).values())


def _by_orientation(slices: list[Slice]) -> list[list[Slice]]:
    groups: list[list[Slice]] = []
    for same in grouped(slices, lambda each: tuple(each.frame.orientation or ())):
        own = np.array(same[0].frame.orientation)
        near = (g for g in groups if np.abs(own - np.array(g[0].frame.orientation)).max() < 0.02)
        if (group := next(near, None)) is None:
            groups.append(same)
        else:
            group += same
    return groups


def _by_dimension(slices: list[Slice], name: str) -> list[list[Slice]]:
    return grouped(slices, lambda each: each.frame.dimensions.get(name))


def _in_turn(slices: list[Slice], key: Callable[[Slice], Any]) -> list[list[Slice]]:
    """Give the n-th slice at each position to the n-th pass. Return none if that is unclear."""
    columns = [sorted(each, key=key) for each in grouped(slices, lambda each: each.height)]
    counts = {count for each in columns for count in (len(each), len(set(map(key, each))))}
    return [list(each) for each in zip(*columns, strict=True)] if len(counts) == 1 else []


def _places(passes: list[list[Slice]]) -> np.ndarray:
    """Return each slice's place in the files' order, as (pass, position)."""
    ordered = sorted((each for own in passes for each in own), key=Slice.turn)
    places = {each: at for at, each in enumerate(ordered)}
    return np.array([[places[each] for each in own] for own in passes])


def _moment(each: Slice, names: Sequence[str]) -> tuple[float, ...]:
    text = " ".join(each.frame.dimensions.get(name, "") for name in names)
    return tuple(map(float, re.findall(r"-?\d+(?:\.\d+)?", text)))


def _by_order(slices: list[Slice], doubts: list[Path]) -> list[list[Slice]]:
    """Split repeated positions by the files' order. Return no stack if that may mix two volumes."""
    columns = grouped(slices, lambda each: each.height)
    differing = [
        name
        for name in DIMENSIONS
        if name not in LOOSE and any(len(_by_dimension(own, name)) > 1 for own in columns)
    ]
    by_number = _in_turn(slices, Slice.turn)
    places = _places(by_number)
    if not set(differing) <= set(ORDINALS):
        return []
    # Numbers that run pass by pass cannot be chance, and hold across midnight, as times do not.
    if by_number and (places[1:].min(axis=1) > places[:-1].max(axis=1)).all():
        return by_number
    if by_time := _in_turn(slices, lambda each: _moment(each, differing)):
        return by_time
    if by_number and not np.ptp(np.diff(places, axis=0), axis=1).any():  # They take regular turns.
        doubts.append(slices[0].file)
        return by_number
    return []


def _phases(slices: list[Slice], doubts: list[Path]) -> list[list[Slice]]:
    """Split where positions repeat, and only there: step-and-shoot has an acquisition a step."""
    if (passes := _passes(slices)) == 1:
        return [slices]
    folders = grouped(slices, lambda each: each.file.parent)
    if len(folders) > 1 and min(len({s.height for s in own}) for own in folders) >= FEWEST_SLICES:
        return [phase for own in folders for phase in _phases(own, doubts)]
    slices = sorted(slices, key=Slice.turn)
    for name in DIMENSIONS:
        groups = _by_dimension(slices, name)
        # The groups must lie over one another, and not side by side as slabs do.
        if len(groups) > 1 and sum(map(_passes, groups)) == passes:
            return [phase for group in groups for phase in _phases(group, doubts)]
    return _by_order(slices, doubts) or [slices]  # Reading it then says that its positions repeat.


def _is_copy(file: Path, other: Path) -> bool:
    """An archive that sends an image twice may stamp each with its own file meta."""
    with suppress(InputError, OSError), parsing(file):  # Reading the series then names the file.
        return filecmp.cmp(file, other, shallow=False) or open_dataset(file) == open_dataset(other)
    return False


def _is_interleaved(stack: list[Slice]) -> bool:
    upward = sorted(stack, key=lambda each: each.height)
    turns = [each.frame.dimensions.get("AcquisitionNumber") for each in upward]
    return len(list(groupby(turns))) > 2 * len(set(turns))


@dataclass
class Stacks:
    """`found` holds the volumes. The other lists hold files that are in none, or were odd."""

    found: list[list[Slice]] = field(default_factory=list)
    unusable: list[Slice] = field(default_factory=list)  # By their `quantity`.
    copies: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    joined: list[Path] = field(default_factory=list)  # The first of a stack with many series UIDs.
    interleaved: list[Path] = field(default_factory=list)
    by_order: list[Path] = field(default_factory=list)

    def _originals(self, headers: Mapping[Path, Header]) -> Iterator[Path]:
        def identity(file: Path) -> Hashable:
            return headers[file].instance, headers[file].series, str(headers[file].frames[0])

        for alike in grouped(headers, identity):
            # The folder that sorts first keeps its files, so that a series stays together.
            first, *others = sorted(alike, key=lambda file: (file.parent, len(file.name), file))
            copies = [file for file in others if _is_copy(first, file)]
            self.copies += copies
            yield from (file for file in alike if file not in copies)

    def _series(self, slices: list[Slice]) -> Iterator[list[Slice]]:
        def study(each: Slice) -> Hashable:
            return each.header.patient, each.header.study, each.header.modality

        def series(each: Slice) -> Hashable:
            return study(each), each.header.series or each.file.parent

        def neighbours(each: Slice) -> Hashable:
            header = each.header
            place = header.frame_of_reference, header.series_number, each.file.parent
            return study(each), place, each.quantity

        groups = grouped(slices, lambda each: (series(each), each.quantity))
        yield from (group for group in groups if len(group) > 1)
        # Some anonymisers give every slice a series UID of its own.
        for group in grouped((group[0] for group in groups if len(group) == 1), neighbours):
            self.joined += [group[0].file] * (len(group) >= FEWEST_SLICES)
            yield group

    def sort(self, headers: Mapping[Path, Header]) -> "Stacks":
        slices = [
            Slice(file, headers[file], index)
            for file in sorted(self._originals(headers))
            for index in range(len(headers[file].frames))
        ]
        self.unusable = [each for each in slices if not each.quantity.is_usable]
        for series in self._series([each for each in slices if each.quantity.is_usable]):
            if not all(each.frame.is_placed for each in series):
                if len(series) > 1 or series[0].frame.stands_for_many:
                    self.found.append(series)  # Reading it says what is wrong.
                else:
                    self.strays.append(series[0].file)
                continue
            parts = [_phases(own, self.by_order) for own in _by_orientation(series)]
            for stack in (phase for own in parts for phase in own):
                if len({each.height for each in stack}) >= FEWEST_SLICES:
                    self.found.append(stack)
                    if _is_interleaved(stack):
                        self.interleaved.append(stack[0].file)
                else:
                    self.strays += dict.fromkeys(each.file for each in stack)
        return self
