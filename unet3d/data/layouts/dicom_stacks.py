"""Sort slices into the stacks that each make one volume, whatever folders they lie in."""

import filecmp
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np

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


def _by_turn(slices: list[Slice]) -> list[list[Slice]]:
    """For whole passes that no tag names: the n-th slice at each position belongs to the n-th."""

    def turn(each: Slice) -> tuple[int, int]:
        return each.header.number or 0, each.index

    columns = [sorted(each, key=turn) for each in grouped(slices, lambda each: each.height)]
    counts = {count for each in columns for count in (len(each), len(set(map(turn, each))))}
    return [list(phase) for phase in zip(*columns, strict=True)] if len(counts) == 1 else [slices]


def _phases(slices: list[Slice]) -> list[list[Slice]]:
    """Tags count only where positions repeat: step-and-shoot has an acquisition for each step."""
    if (passes := _passes(slices)) == 1:
        return [slices]
    folders = grouped(slices, lambda each: each.file.parent)
    if len(folders) > 1 and min(len({s.height for s in own}) for own in folders) >= FEWEST_SLICES:
        return [phase for own in folders for phase in _phases(own)]
    slices = sorted(slices, key=lambda each: (each.header.number or 0, each.index))
    for tag in range(len(slices[0].frame.phase)):
        phases = grouped(slices, lambda each, tag=tag: each.frame.phase[tag])  # type: ignore[misc]
        if len(phases) == passes and all(_passes(phase) == 1 for phase in phases):
            return phases
    return _by_turn(slices)


def _is_copy(file: Path, other: Path) -> bool:
    """An archive that sends an image twice may stamp each with its own file meta."""
    with suppress(InputError, OSError), parsing(file):  # Reading the series then names the file.
        return filecmp.cmp(file, other, shallow=False) or open_dataset(file) == open_dataset(other)
    return False


def _is_interleaved(stack: list[Slice]) -> bool:
    turns = [each.frame.phase[0] for each in sorted(stack, key=lambda each: each.height)]
    return len(list(groupby(turns))) > 2 * len(set(turns))


@dataclass
class Stacks:
    """`found` holds the volumes. The other lists hold files that are in none, or were odd."""

    found: list[list[Slice]] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    joined: list[Path] = field(default_factory=list)  # The first of a stack with many series UIDs.
    interleaved: list[Path] = field(default_factory=list)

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
            return study(each), header.frame_of_reference, header.series_number, each.file.parent

        groups = grouped(slices, series)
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
        for series in self._series(slices):
            if not all(each.frame.is_placed for each in series):
                if len(series) > 1 or not series[0].frame.phase:  # The latter has many frames.
                    self.found.append(series)  # Reading it says what is wrong.
                else:
                    self.strays.append(series[0].file)
                continue
            for stack in (phase for own in _by_orientation(series) for phase in _phases(own)):
                if len({each.height for each in stack}) >= FEWEST_SLICES:
                    self.found.append(stack)
                    if _is_interleaved(stack):
                        self.interleaved.append(stack[0].file)
                else:
                    self.strays += dict.fromkeys(each.file for each in stack)
        return self
