"""From an index of DICOM files to cases, with their contours and an account of every other file."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.data.findings import UnusableError
from unet3d.data.formats.dicom.attributes import Quantity
from unet3d.data.formats.dicom.headers import Content, Header
from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.dicom_index import DicomIndex
from unet3d.data.layouts.dicom_stacks import Slice, Stacks, grouped
from unet3d.data.layouts.listing import Listing, note, walk
from unet3d.data.preparation.cache import Cache
from unet3d.runtime.wording import listed
from unet3d.structs import Case, Finding, Modality, Structures

_SPOKEN = {"PT": "PET"}
_DRAWN = (Content.STRUCTURE_SET, Content.SEGMENTATION)
NO_ID = re.compile(
    r"(anon|anonymous|anonymi[sz]ed|unknown|none|null|n/?a|removed|no_?id|patient_?id|[0x_. -]*)",
    re.I,
)
_ASIDE = {
    Content.SCOUT: "is a scout image",
    Content.PICTURE: "is a screenshot or another picture, in colour or with no position",
    Content.DERIVED: "is a projection or a material map, whose values are not a scan's",
    Content.OTHER: "is DICOM with no scan or contour, such as a directory, report, plan or dose",
}


def _name(root: Path, folder: Path, series: str) -> str:
    return f"{folder.relative_to(root).as_posix()}/{series}".removeprefix("./")


def _case(root: Path, stack: Sequence[Slice]) -> Case:
    header, files = stack[0].header, sorted({each.file for each in stack})
    places = {file: place for place, file in enumerate(files)}
    folder = Path(os.path.commonpath([file.parent for file in files]))
    is_whole = len(stack) == sum({each.file: len(each.header.frames) for each in stack}.values())
    return Case(
        _name(root, folder, min(each.header.series for each in stack)),
        folder,
        slices=tuple(files),
        frames=() if is_whole else tuple((places[each.file], each.index) for each in stack),
        patient=None if NO_ID.fullmatch(header.patient) else header.patient,
    )


def _numbered(cases: list[Case]) -> list[Case]:
    """The phases of a series share a folder and a UID."""
    counts, seen = Counter(case.name for case in cases), Counter[str]()
    for at, case in enumerate(cases):
        seen[case.name] += 1
        if counts[case.name] > 1:
            cases[at] = replace(case, name=f"{case.name}-{seen[case.name]}")
    return cases


def _targets(
    drawn: Header, by_uid: Mapping[str, set[int]], stacks: Sequence[Sequence[Slice]]
) -> set[int]:
    """The stacks that it was drawn on: by its images, its series, or else its frame."""
    matches = [by_uid[each] for each in drawn.references if each in by_uid]
    if matches:  # An image is in fewer stacks than its series is.
        fewest = min(map(len, matches))
        return {at for match in matches if len(match) == fewest for at in match}
    headers = {at: stack[0].header for at, stack in enumerate(stacks)}
    alike = {
        at
        for at, header in headers.items()
        if (header.frame_of_reference, header.patient) == (drawn.frame_of_reference, drawn.patient)
    }
    is_clear = len({headers[at].series for at in alike}) == 1 and drawn.frame_of_reference
    return alike if is_clear else set()


def _structures(index: DicomIndex, stacks: Sequence[Sequence[Slice]]) -> dict[Path, set[int]]:
    by_uid: dict[str, set[int]] = {}
    for at, stack in enumerate(stacks):
        for each in stack:
            by_uid.setdefault(each.header.series, set()).add(at)
            by_uid.setdefault(each.header.instance, set()).add(at)
    drawn = {file: header for file, header in index.headers.items() if header.content in _DRAWN}
    return {file: _targets(header, by_uid, stacks) for file, header in drawn.items()}


def with_structures(case: Case, headers: Mapping[Path, Header]) -> Case:
    names = tuple(dict.fromkeys(name for each in headers.values() for name in each.structures))
    if not names:
        return case
    return replace(case.with_mask(next(iter(headers))), structures=Structures((*headers,), names))


def skipped_contours(headers: Mapping[Path, Header]) -> list[Finding]:
    files = [file for file, header in headers.items() if header.skipped]
    named = list(dict.fromkeys(each for file in files for each in headers[file].skipped))
    shown = ", ".join(named[:20]) + (f" and {len(named) - 20} more" if named[20:] else "")
    found = f"has contours that enclose nothing, and are skipped: {shown}"
    return note("skipped-contours", files, found, "To use one, draw it as closed outlines")


def _are_twins(headers: Sequence[Header]) -> bool:
    """One structure set and one segmentation of the same moment, as a sample has."""
    contents, times = {each.content for each in headers}, {each.made for each in headers}
    return len(headers) == len(contents) and len(times) == 1 and "" not in times


def _attach(index: DicomIndex, stacks: Stacks, used: dict[int, Case]) -> list[Finding]:
    """Give each case in `used` its structure sets and segmentations, the newest first."""
    targets, repeated, borrowed = _structures(index, stacks.found), [], []
    newest = sorted(targets, key=lambda file: index.headers[file].made, reverse=True)
    for at, case in used.items():
        own = {file: index.headers[file] for file in newest if at in targets[file]}
        used[at], header = with_structures(case, own), stacks.found[at][0].header
        names = [name.casefold() for each in own.values() for name in each.structures]
        if len(own) > 1 and len(set(names)) < len(names) and not _are_twins([*own.values()]):
            repeated.append(case.name)
        uids = {header.series, *(each.header.instance for each in stacks.found[at])}
        borrowed += [file for file, each in own.items() if uids.isdisjoint(each.references)]
    lost, choose = [file for file in targets if not targets[file]], "Remove the files not to use"
    maps = {at for at, own in enumerate(stacks.found) if own[0].quantity != Quantity.SCAN}
    on_maps = [file for file in targets if targets[file] & maps and not targets[file] & used.keys()]
    return [
        *note("unused-mask", on_maps, "was drawn on a series that is set aside", "It is left out"),
        *skipped_contours({f: index.headers[f] for f in targets if targets[f] & used.keys()}),
        *note("unused-mask", lost, "was drawn on no series that is here", "Export its series too"),
        *note(
            "several-masks",
            repeated,
            "has a structure in several files. The newest is used",
            choose,
        ),
        *note(
            "other-series",
            borrowed,
            "is used for a series that it does not name, in its frame of reference",
            "Check its outlines",
        ),
    ]


def _census(used: Counter[str], skipped: Counter[str], index: DicomIndex, wanted: Modality) -> str:
    def in_words(counts: Counter[str]) -> str:
        return listed([f"{n} {_SPOKEN.get(name, name)}" for name, n in sorted(counts.items())])

    parts = [f"{in_words(used)} used" if used else f"no {wanted.name} used"]
    parts += [f"{in_words(skipped)} skipped"] if skipped else []
    contents = Counter(header.content for header in index.headers.values())
    for kind in filter(contents.get, _DRAWN):
        parts.append(f"{contents[kind]} {kind.value.removesuffix('s' * (contents[kind] == 1))}")
    return "; ".join(parts)


def _set_aside(index: DicomIndex, stacks: Stacks, listing: Listing) -> None:
    fix = "It is left out"
    for content, found in _ASIDE.items():
        files = [file for file, header in index.headers.items() if header.content == content]
        listing.findings += note("set-aside", files, found, fix)
    for own in grouped(stacks.unusable, lambda each: each.quantity):
        quantity, files = own[0].quantity, list(dict.fromkeys(s.file for s in own))
        unpack = ". To use it, convert it with dcm2niix" if quantity == Quantity.MOSAIC else ""
        listing.findings += note("set-aside", files, f"is {quantity}", fix + unpack)
    found = "is not part of a stack of 4 or more parallel slices"
    listing.findings += note("set-aside", stacks.strays, found, fix)
    listing.findings += note("set-aside", stacks.copies, "repeats another file", fix)
    found = "begins a stack in which each slice has its own series UID"
    listing.findings += note("series-uids", stacks.joined, found, "It is read as one series")
    found = "is in a series whose repeated positions only the files' order tells apart"
    listing.findings += note("by-order", stacks.by_order, found, "Look for stripes in a side view")
    found = "begins a stack whose slices alternate between acquisitions"
    fix = "It is read as one scan. If those are phases, export each on its own"
    listing.findings += note("interleaved", stacks.interleaved, found, fix)


def _scans_among(cases: dict[int, Case], stacks: Stacks, listing: Listing) -> dict[int, Case]:
    """Set other quantities aside. An export that holds just one of them must be meant as it is."""
    groups = grouped(cases, lambda at: stacks.found[at][0].quantity)
    kept = {}
    for own in groups:
        quantity = stacks.found[own[0]][0].quantity
        names, found = [cases[at].name for at in own], f"is {quantity}"
        if quantity == Quantity.SCAN or len(groups) == 1:
            kept = {at: cases[at] for at in own}
        if quantity != Quantity.SCAN and len(groups) == 1:
            fix = "It is used, since there is no other kind. Check that you mean it"
            listing.findings += note("other-quantity", names, found, fix)
        elif quantity != Quantity.SCAN:
            fix = "It is left out. To use such series, export them alone"
            listing.findings += note("set-aside", names, found, fix)
    return kept


def list_dicom(
    root: Path,
    index: DicomIndex,
    wanted: Modality = Modality.CT,
    beside_scans: bool = False,
) -> Listing:
    """The series of one modality: the wanted one, or in a cohort without any, the commonest."""
    listing = Listing("DICOM", findings=list(index.damaged.values()))
    slices = {file: each for file, each in index.headers.items() if each.content == Content.SLICES}
    stacks = Stacks().sort(slices)
    _set_aside(index, stacks, listing)
    modalities = Counter(stack[0].header.modality for stack in stacks.found)
    chosen = (
        wanted.dicom
        if beside_scans or wanted.dicom in modalities
        else max(modalities, key=modalities.__getitem__, default="")
    )

    # A damaged file may be a series' first or last slice, whose loss would leave no gap to notice.
    spoilt = {file.parent for file in index.damaged}
    cases = {
        at: _case(root, s) for at, s in enumerate(stacks.found) if s[0].header.modality == chosen
    }
    cases = _scans_among(cases, stacks, listing)
    used = {at: c for at, c in cases.items() if spoilt.isdisjoint(f.parent for f in c.slices)}
    unsure = [case.name for at, case in cases.items() if at not in used]
    found, fix = "shares a folder with a damaged file, which may be its slice", "It is left out"
    listing.findings += note("set-aside", unsure, found, fix, shown=20)
    listing.findings += _attach(index, stacks, used)
    listing.cases = sorted(_numbered(list(used.values())), key=lambda case: case.name)

    patients = {header.patient for header in index.headers.values()} - {""}
    patients -= {stacks.found[at][0].header.patient for at in cases}
    found = f"is a patient with no {_SPOKEN.get(chosen, chosen) or wanted.name} series"
    listing.findings += note("no-scan", sorted(patients), found, "Check the export", shown=20)
    others = modalities - Counter({chosen: len(cases)})
    listing.census = _census(Counter({chosen: len(used)} if used else {}), others, index, wanted)
    listing.modality = next((each for each in Modality if used and each.dicom == chosen), None)
    return listing


def series_in(
    folder: Path,
    cache: Cache | None = None,
    looks_below: bool = True,
) -> Listing:
    """List a folder that the user has named as one scan."""
    index, problems = DicomIndex(cache), list[Finding]()
    for place, _, files in walk(folder, problems):
        index.add([file for file in files if stem_of(file) is None])
        if not looks_below or (place == folder and any(h.frames for h in index.headers.values())):
            break  # Folders below a series are not part of it.
    listing = list_dicom(folder, index)
    return replace(listing, findings=problems + listing.findings)


def only_series(listing: Listing, code: str, subject: object) -> Case:
    """Return its one series without any contours, or else raise a finding of this `code`."""
    for problem in (each for each in listing.findings if each.fatal):
        raise UnusableError(problem.code, problem.subject, problem.found, problem.fix)
    if len(listing.cases) != 1:
        aside = "".join(f"; a file {f.found}" for f in listing.findings if f.code == "set-aside")
        found = f"holds {len(listing.cases)} DICOM series{aside}"
        raise UnusableError(code, subject, found, "Name a file, or a folder with one series")
    return replace(listing.cases[0], structures=None)
