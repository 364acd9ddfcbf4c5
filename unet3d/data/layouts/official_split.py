"""Which cases a data set says are its test set and its validation set, by names or in lists."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.table import heading_of
from unet3d.structs import Case

TEST, VALIDATION, TRAINING = "test", "validation", "training"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ENDING = "(set|data|dataset|image|img|case|scan|volume|list)?s?"
_SIDE_WORDS = {
    TEST: re.compile(f"test(ing)?{_ENDING}"),
    VALIDATION: re.compile(f"val(id|idation)?{_ENDING}"),
    TRAINING: re.compile(f"train(ing)?{_ENDING}"),
}
_DECATHLON_FOLDER = re.compile(r"(?:images|labels)(Tr|Va|Ts)\d?", re.IGNORECASE)
_DECATHLON_SIDES = {"tr": TRAINING, "va": VALIDATION, "ts": TEST}
_RETEST = re.compile(r"(?<![a-z])re[\W_]?test", re.IGNORECASE)
# KiTS19's test cases lie among the others. Later editions have masks for them, to train on.
_KITS_TEST = re.compile(r"(^|/)case_00(2[1-9]|3\d)\d/imaging\.")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "datasplit", "traintest", "trainvaltest")
_LIST_NAME = re.compile(r"meta|split|data|list|cases|participants|manifest|test|val", re.IGNORECASE)
_LARGEST_LIST_BYTES = 1 << 26


def _side_named(name: str) -> str | None:
    """Return the side that a name such as `Testing` or `val_images` gives, if it gives just one."""
    if folder := _DECATHLON_FOLDER.fullmatch(name):
        return _DECATHLON_SIDES[folder[1].lower()]
    words = [word.lower() for word in _WORD.findall(name)]
    if "bolus" in words:  # A test bolus times a contrast agent.
        return None
    sides = [side for side, pattern in _SIDE_WORDS.items() if any(map(pattern.fullmatch, words))]
    return sides[0] if len(sides) == 1 else None


def _strictest(sides: Collection[str | None]) -> str | None:
    return next((side for side in (TEST, VALIDATION, TRAINING) if side in sides), None)


def _sides_by_path(cases: Sequence[Case]) -> dict[str, str | None]:
    """Read the names below `data.root`. Its own name says nothing, since the user chose it."""
    paths = {case.name: case.name.split("/") for case in cases}
    named = {name: [_side_named(part) for part in parts] for name, parts in paths.items()}
    # In a test-retest study, "test" is a patient's first scan.
    if any(map(_RETEST.search, paths)):
        named = {name: [None if s == TEST else s for s in own] for name, own in named.items()}
    if len({own[-1] for own in named.values()}) == 1:  # A word in every file's name parts nothing.
        named = {name: own[:-1] for name, own in named.items()}
    # A folder that holds every case counts only if nothing below it names a side.
    shared = len(Path(os.path.commonpath([Path(name).parent for name in paths])).parts)
    start = shared if any(side for own in named.values() for side in own[shared:]) else 0
    sides = {name: _strictest(own[start:]) for name, own in named.items()}
    is_in_test_folder = all(TEST in own[:shared] for own in named.values())
    if set(sides.values()) == {TEST} and not is_in_test_folder:  # As in test_1/ and test_2/.
        return dict.fromkeys(sides)
    for case in cases:
        # BraTS ranks methods on what it calls its validation data.
        is_brats_test = sides[case.name] == VALIDATION and "brats" in case.name.lower()
        if is_brats_test or (_KITS_TEST.search(case.name) and not case.mask):
            sides[case.name] = TEST
    return sides


def _plain(entry: str) -> str:
    """Return a path or an ID without its extension and nnU-Net's channel number."""
    path = Path(entry.strip().replace("\\", "/"))
    return (path.parent / (stem_of(path) or path.name).removesuffix("_0000")).as_posix()


def _aliases(image: Path, folder: Path) -> set[str]:
    """Return what a list in `folder` may call a scan: any run of the names in its path."""
    parts = _plain(str(image.relative_to(folder))).split("/")
    runs = (parts[start:end] for end in range(len(parts) + 1) for start in range(end))
    return {_plain(str(image)), *map("/".join, runs)}


def _table_entries(text: str, aliases: set[str]) -> Iterator[tuple[str, str | None]]:
    """The cases are taken from the column that names most of them."""
    lines = text.splitlines() or [""]
    table = csv.DictReader(lines, delimiter=max(",;\t", key=lines[0].count), restval="")
    headings = {heading_of(each): each for each in table.fieldnames or ()}
    split = next((headings.pop(each) for each in _SPLIT_HEADINGS if each in headings), None)
    if split is None or not headings:
        return
    rows = list(table)
    ids = max(headings.values(), key=lambda key: len(aliases & {_plain(row[key]) for row in rows}))
    yield from ((row[ids], _side_named(row[split])) for row in rows)


def _json_entries(text: str) -> Iterator[tuple[str, str | None]]:
    """As in the Decathlon and MONAI, a side lists paths, or objects that have an `image`."""
    content = json.loads(text)
    for key, entries in content.items() if isinstance(content, dict) else ():
        for entry in entries if isinstance(entries, list) else ():
            images = entry.get("image") if isinstance(entry, dict) else entry
            for image in images if isinstance(images, list) else [images]:
                yield str(image), _side_named(key)


def _listed_sides(file: Path, aliases: set[str]) -> Iterator[tuple[str, str | None]]:
    """A file that cannot be read as a list is some other paperwork."""
    with suppress(OSError, ValueError, RecursionError, csv.Error):
        if not file.is_file() or file.stat().st_size > _LARGEST_LIST_BYTES:
            return
        text, suffix = file.read_text("utf-8-sig", errors="replace"), file.suffix.lower()
        if suffix == ".json":
            yield from _json_entries(text)
        elif entries := list(_table_entries(text, aliases)):
            yield from entries
        elif side := _side_named(file.stem):  # As in test.txt, with a case on each line.
            yield from ((re.split("[,;\t]", line)[0], side) for line in text.splitlines())


def _lists_in(folder: Path, is_above_root: bool) -> Iterator[Path]:
    """A folder above the scans may hold other projects' tables, so there the name must fit."""
    for file in sorted([*folder.glob("[!.]*.*"), *folder.glob("[Ss]plit*/[!.]*.*")]):
        suffix = file.suffix.lower()
        is_table = suffix in (".csv", ".tsv")
        is_named = (is_table or suffix in (".json", ".txt")) and _LIST_NAME.search(file.stem)
        if (is_named or (is_table and not is_above_root)) and "fold" not in file.stem.lower():
            yield file


def _sides_by_list(
    root: Path, cases: Sequence[Case], by_path: Mapping[str, str | None]
) -> Iterator[tuple[str, str, Path]]:
    """Yield a case's name, its side and the list that gives it, such as a `meta.csv`."""
    inside: dict[Path, dict[str, Path]] = {}
    for case in cases:
        image = Path(os.path.normpath(case.image.absolute()))
        for folder in image.parents:
            if folder.is_relative_to(root.parent):
                inside.setdefault(folder, {})[case.name] = image
    for folder, images in inside.items():
        for file in _lists_in(folder, is_above_root=folder == root.parent):
            names: dict[str, list[str]] = {}
            for name, image in images.items():
                for alias in _aliases(image, folder):
                    names.setdefault(alias, []).append(name)
            for entry, side in _listed_sides(file, set(names)):
                meant = names.get(_plain(entry), [])
                # Each side's folder may number its cases from 1.
                for name in [each for each in meant if by_path[each] == side] or meant:
                    if side:
                        yield name, side, file


def mark_official_split(root: Path, listing: Listing, reads_paths: bool) -> None:
    """Set each case's `split` as the data set gives it, and `listing.test_marks` to what says so.

    Without a validation set, the training cases stay unmarked, so that some are held out.
    """
    cases, root = listing.cases, Path(os.path.normpath(root.absolute()))
    by_path = _sides_by_path(cases) if reads_paths else {case.name: case.split for case in cases}
    sides = dict(by_path)
    marks = {name: "its path" for name, side in sides.items() if side == TEST}
    for name, side, file in _sides_by_list(root, cases, by_path):
        sides[name] = _strictest([sides[name], side])
        if side == TEST:
            marks[name] = str(file)
    if len(marks) == len(cases) and _side_named(root.name) == TEST:
        return  # The user has asked for this very folder.
    # A test patient's other scans would leak too, unless an anonymiser gave everybody one ID.
    tested = {case.patient for case in cases if case.name in marks} - {None}
    if all(case.patient in tested for case in cases) and len(marks) < len(cases):
        cases[:] = [replace(c, patient=None) if c.name in marks else c for c in cases]
    else:
        marks = {case.name: "its patient" for case in cases if case.patient in tested} | marks
    others = {side for name, side in sides.items() if name not in marks}
    has_validation = VALIDATION in others and len(others) > 1
    for at, case in enumerate(cases):
        split = sides[case.name] if has_validation else case.split
        cases[at] = replace(case, split=TEST if case.name in marks else split)
    listing.test_marks = marks


def leave_test_set_out(listing: Listing, kept: Collection[str]) -> None:
    """A folder that holds nothing else keeps its cases, which can then only be tested on."""
    marks = {name: mark for name, mark in listing.test_marks.items() if name not in kept}
    if len(marks) < len(listing.cases):
        listing.cases = [case for case in listing.cases if case.name not in marks]
    for mark in dict.fromkeys(marks.values()):
        names = [name for name in sorted(marks) if marks[name] == mark]
        found = f"is in the test set, by {mark}, and is never trained or validated on"
        fix = "To use it, give these scans alone, in a folder or a manifest"
        listing.findings += note("test-set", names, found, fix, shown=5)
