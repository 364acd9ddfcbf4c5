"""Which cases a data set says are its test set and its validation set, by names or in lists."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.lists import CaseList, lists_of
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


def _json_entries(listed: CaseList) -> Iterator[tuple[str, str | None]]:
    """As in the Decathlon and MONAI, a side lists paths, or objects that have an `image`."""
    for key, entries in listed.sections().items():
        for entry in entries if isinstance(entries, list) else ():
            images = entry.get("image") if isinstance(entry, dict) else entry
            for image in images if isinstance(images, list) else [images]:
                yield str(image), _side_named(key)


def _listed_sides(listed: CaseList) -> Iterator[tuple[str, str | None]]:
    if listed.is_json:
        yield from _json_entries(listed)
        return
    rows = listed.rows()
    headings = list(rows[0]) if rows else []
    split = next((each for each in _SPLIT_HEADINGS if each in headings), None)
    if split and len(headings) > 1:
        ids = listed.naming_column(rows, [each for each in headings if each != split])
        yield from ((row[ids], _side_named(row[split])) for row in rows)
    elif side := _side_named(listed.file.stem):  # As in test.txt, with a case on each line.
        yield from ((re.split("[,;\t]", line)[0], side) for line in listed.text.splitlines())


def _sides_by_list(
    root: Path, cases: Sequence[Case], by_path: Mapping[str, str | None]
) -> Iterator[tuple[str, str, Path]]:
    """Yield a case's name, its side and the list that gives it, such as a `meta.csv`."""
    for listed in lists_of(root, cases):
        for entry, side in () if "fold" in listed.file.stem.lower() else _listed_sides(listed):
            meant = listed.meant_by(entry)
            # Each side's folder may number its cases from 1.
            for name in [each for each in meant if by_path[each] == side] or meant:
                if side:
                    yield name, side, listed.file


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
