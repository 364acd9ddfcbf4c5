"""Tell from their names which masks belong to which scans, and which scans to one patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.listing import Listing, note
from unet3d.structs import Case

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_MASK_WORD = re.compile(r"(seg|segm|segmentation|mask|label|labelmap|lbl|gt|annotation)s?")
_MASK_NAME = re.compile(r"(^|[\W_])(segm?|segmentation|mask|labels?|gt)($|[\W_])", re.IGNORECASE)
_IMAGE_WORD = re.compile(r"(image|img|im|imaging|volume|vol|scan|ct|data)s?")
_PERSON = re.compile(r"(person|patient|subject|case|pat|pt|sub|id|p)[\W_]?\d+", re.IGNORECASE)
_BIDS_SUBJECT = re.compile(r"(?:^|/)(sub-[a-zA-Z0-9]+)[_/]")
_RESAMPLED = re.compile(r"_(Tilt|Eq|Crop)_\d+(?=[._])")  # As dcm2niix names its second copies.


def is_mask(file: Path) -> bool:
    return bool(_MASK_NAME.search(stem_of(file) or ""))


def _stem(case: Case) -> str:
    return stem_of(Path(case.name)) or case.name.rpartition("/")[2]


def _words(case: Case) -> list[str]:
    path = f"{case.name.rpartition('/')[0]}/{_stem(case)}"
    return [word.casefold() for word in _WORD.findall(path)]


def paired(cases: list[Case]) -> list[Case]:
    """A mask's path is its scan's, but for words such as `images`, `labels` and `volume`.

    Where two could be meant, none is taken.
    """
    scans, masks = defaultdict(list), defaultdict(list)
    for case in (case for case in cases if not case.mask):
        words = _words(case)
        key = tuple(w for w in words if not (_MASK_WORD.fullmatch(w) or _IMAGE_WORD.fullmatch(w)))
        # A folder such as `segmentation_study` may hold both sides.
        marks = sum(bool(_MASK_WORD.fullmatch(word)) for word in words)
        scans[key, marks].append(case)
        if key[-1:] == ("0000",):  # nnU-Net's channel.
            scans[key[:-1], marks].append(case)
        for fewer in range(marks):
            masks[key, fewer].append(case)
    pairs = {
        scans[key][0]: own[0] for key, own in masks.items() if len(own) == len(scans[key]) == 1
    }
    taken = set(pairs.values())
    return [
        case.with_mask(pairs[case].image) if case in pairs else case
        for case in cases
        if case not in taken
    ]


def note_twins(listing: Listing) -> None:
    names = {case.name for case in listing.cases}
    pairs = ((name, _RESAMPLED.sub("", name)) for name in sorted(names))
    listing.twins = [(copy, first) for copy, first in pairs if copy != first and first in names]
    found = "is a converter's resampled copy of a scan that is here too"
    fix = "Both stay on one side of the split; remove one so that it does not count twice"
    listing.findings += note("duplicate", [f"{a} (of {b})" for a, b in listing.twins], found, fix)


def _places(cases: Sequence[Case]) -> dict[str, list[str]]:
    """The parts of each case's path, less a folder such as `images` that holds them all."""
    parts = {case.name: case.name.split("/") for case in cases}
    while len({own[0] for own in parts.values()}) == 1 and min(map(len, parts.values())) > 2:
        parts = {name: own[1:] for name, own in parts.items()}
    return parts


def _are_patients(root: Path, listing: Listing, tops: Mapping[str, str]) -> bool:
    """Top-level folders are patients if there are at least as many as any of them has scans.

    That tells `patient/visit.nii` from `site/patient.nii`.
    """
    counts, inside = Counter(tops.values()), [c for c in listing.cases if c.name in tops]
    if len(counts) < max([2, *counts.values()]):
        return False
    stems = [_stem(case) for case in inside if not (case.slices or tops[case.name] in _stem(case))]
    if len(stems) < len(inside) or min(counts.values()) == 1:
        return True
    are_words, are_distinct = not re.search(r"\d", "".join(counts)), len(set(stems)) == len(stems)
    if are_words and are_distinct and all(map(_PERSON.fullmatch, stems)):
        return False
    if are_words or are_distinct:
        found = "has folders that were taken for patients"
        fix = "If they are classes, train with condition=class, or else use a manifest"
        listing.findings += note("folders-as-patients", [root], found, fix)
    return True


def name_patients(root: Path, listing: Listing, studies: Mapping[str, str], classes: bool) -> None:
    """Infer each case's patient from its path, or from its DICOM study UID in `studies`."""
    places = _places(listing.cases)
    tops = {name: parts[0] for name, parts in places.items() if parts[1:]}
    by_folder = not classes and _are_patients(root, listing, tops)
    folders = defaultdict(set)
    for case in listing.cases:
        folders[studies.get(case.name)].add(tops.get(case.name))

    def patient(case: Case) -> str | None:
        if subject := _BIDS_SUBJECT.search(case.name):
            return subject[1]
        study, top = studies.get(case.name), tops.get(case.name)
        if study and not (by_folder and top and len(folders[study]) == 1):
            return f"of study {study}"
        if classes and top:  # One name in two classes is one patient, to be safe.
            return places[case.name][1] if places[case.name][2:] else _stem(case)
        return top if by_folder else None

    listing.cases = [
        replace(
            case,
            patient=case.patient or patient(case),
            metadata={"class": tops[case.name]} if classes and case.name in tops else {},
        )
        for case in listing.cases
    ]
