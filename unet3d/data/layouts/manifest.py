"""A CSV manifest with image, mask, class, patient, split and the columns that a condition reads."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path

from unet3d.data.findings import UnusableError
from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.dicom import only_series, series_in
from unet3d.data.layouts.listing import Listing
from unet3d.data.layouts.table import heading_of, read_table
from unet3d.data.numbers import parse_number
from unet3d.data.preparation.cache import Cache
from unet3d.data.vocabulary import names_of
from unet3d.runtime.console import no_progress
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version
from unet3d.structs import MASK, SOURCE, Case, Finding, Kind

FORMAT_VERSION = 1
_HEADINGS = {
    "image": ("image", "images", "imagepath", "imagefile", "scan"),
    "mask": ("mask", "masks", "maskpath", "maskfile", "segmentation"),
    "class": ("class", "classname"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "split": ("split",),
    "format_version": ("formatversion",),
}
_COLUMNS = {heading: name for name, headings in _HEADINGS.items() for heading in headings}
# "label", "phase" and "dataset" each have two usual meanings, so they are left to the user.
_OTHER_HEADINGS = {
    "image": ("img", "imgpath", "ct", "ctpath", "scanpath", "filename", "filepath", "file", "path"),
    "mask": ("seg", "segpath", "segmentationpath", "labelmap", "labelpath", "labelfile"),
    "class": ("category", "classlabel"),
    "patient": (
        "patientname",
        "patientnumber",
        "patientno",
        "subjectname",
        "participantid",
        "participant",
        "patid",
        "ptid",
        "pid",
        "mrn",
    ),
    "split": ("set", "subset", "partition", "datasplit", "splitname", "traintest", "trainvaltest"),
}
_SYNONYMS = {heading: name for name, headings in _OTHER_HEADINGS.items() for heading in headings}
PATIENT_HEADINGS = (*_HEADINGS["patient"], *_OTHER_HEADINGS["patient"])
_USUAL_INPUTS = {MASK: Kind.LABEL_MAP, "class": Kind.CLASS}
_NEAR_TWINS = 0.85
_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null"}


def _text(row: dict[str, str], column: str) -> str | None:
    value = " ".join(unicodedata.normalize("NFC", row.get(column, "")).split())
    return None if value.casefold() in _BLANKS else value


def patient_in(cell: str) -> str | None:
    """A spreadsheet respells a number in some rows: 01001, 1001.0, 1,001 or 1.001e+03.

    Taking those as one patient is safe, while taking them as two could leak across the split.
    """
    value = _text({"patient": cell}, "patient") or ""
    value = unicodedata.normalize("NFKC", value).casefold().removeprefix("'")
    if re.fullmatch(r"\d{1,3}([ ,.']\d{3})+", value):
        value = re.sub(r"\D", "", value)
    if re.fullmatch(r"\d{1,20}([.,]\d{1,20})?(e\+\d{1,2})?", value):
        number = Decimal(value.replace(",", "."))
        return str(int(number)) if number == int(number) else value
    return value or None


def _locate(folder: Path, written: str, where: str) -> Path:
    """Also find a path that was typed on Windows, or whose accents macOS composed otherwise."""
    slashed = written.replace("\\", "/")
    for spelling in (
        written,
        slashed,
        *(unicodedata.normalize(f, slashed) for f in ("NFC", "NFD")),
    ):
        path = folder / os.path.expanduser(spelling.replace("\0", "?"))  # noqa: PTH111 - never raises
        if os.path.lexists(path):
            return path
    fix = f"Mend the path; a relative one starts at {folder}"
    if re.fullmatch(r"[\d.,/-]+(E\+\d+)?|\d+-[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d+", written):
        fix += ". A spreadsheet takes 007 for a number and 1-2 for a date, unless they are text"
    elif "?" in written or not written.isascii():
        fix += ". A spreadsheet may change accents, unless it saves as CSV (UTF-8)"
    raise UnusableError("missing", where, f"{written!r} does not exist", fix)


def _inputs(
    folder: Path, row: dict[str, str], where: str, kinds: Mapping[str, Kind]
) -> tuple[dict[str, Path], dict[str, str | float]]:
    images: dict[str, Path] = {}
    metadata: dict[str, str | float] = {}
    for name, kind in kinds.items():
        if (text := _text(row, name)) is None:
            continue
        if kind.is_spatial:
            images[name] = _locate(folder, row[name], where)
        else:
            metadata[name] = parse_number(where, name, text) if kind == Kind.NUMBER else text
    return images, metadata


def _series(folder: Path, written: str, where: str, cache: Cache, notes: list[Finding]) -> Case:
    """Return the one DICOM series in a row's folder, without the structure sets beside it."""
    is_stray = not written.strip(" ./\\~")  # Such a cell must not start a search of the whole disk.
    listing = series_in(folder, cache, looks_below=not is_stray)
    case = only_series(listing, "bad-row", f"{where}: {written!r}")
    notes += [
        replace(f, subject=str(folder)) for f in listing.findings if f.code == "other-quantity"
    ]
    return case


def _case(
    folder: Path,
    row: dict[str, str],
    where: str,
    cache: Cache,
    kinds: Mapping[str, Kind],
    notes: list[Finding],
) -> Case:
    if not _text(row, "image"):
        raise UnusableError("bad-row", where, "names no image", "Fill it in, or remove the row")
    for column, cell in row.items():
        if re.fullmatch(r"#[A-Z/0]+[!?]", cell):
            found = f"the {column} is the spreadsheet error {cell}"
            raise UnusableError("bad-row", where, found, "Mend the formula")
    split = unicodedata.normalize("NFKC", _text(row, "split") or "").rstrip(".")
    if split and split.casefold() not in _SPLITS:
        raise UnusableError("bad-row", where, f"the split is {split!r}", "Use train, val or test")
    image = _locate(folder, row["image"], where)
    name = unicodedata.normalize("NFC", os.path.normpath(row["image"].replace("\\", "/")))
    case = Case(name, image)
    if image.is_dir():
        case = replace(_series(image, row["image"], where, cache, notes), name=name)
    elif stem_of(image) is None:
        found = f"{row['image']!r} is not a NIfTI, NRRD or MetaImage file"
        raise UnusableError("bad-row", where, found, "For DICOM, name the series' folder")
    images, metadata = _inputs(folder, row, where, kinds)
    return replace(
        case,
        images=images,
        metadata=metadata,
        patient=patient_in(row.get("patient", "")) or case.patient,
        split=_SPLITS[split.casefold()] if split else None,
    )


def _near_twins(path: Path, cases: list[Case], column: str) -> Iterator[Finding]:
    """Classes that differ by punctuation or a slip of the hand. Those of other numbers do not."""
    counts = Counter(str(c.metadata[column]).casefold() for c in cases if column in c.metadata)
    plain = {
        name: re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name))
        for name, _ in counts.most_common(200)
    }
    for usual, rare in combinations(plain, 2):
        same_numbers = re.findall(r"\d+", usual) == re.findall(r"\d+", rare)
        if same_numbers and SequenceMatcher(None, plain[usual], plain[rare]).ratio() >= _NEAR_TWINS:
            found = f"has the classes {usual!r} ({counts[usual]}) and {rare!r} ({counts[rare]})"
            yield Finding(
                "class-twins", str(path), found, "If they are one, spell them alike", fatal=False
            )


def _read_rows(
    path: Path, further: Mapping[str, Kind], scan_columns: Sequence[str]
) -> tuple[list[tuple[int, dict[str, str]]], list[str]]:
    """The rows, and the unused headings. A synonym counts only if some value under it fits."""
    fits: dict[str, Callable[[str], object]] = {
        "split": lambda cell: cell.casefold().rstrip(".") in _SPLITS,
        "mask": lambda cell: re.search(r"[/\\]", cell) or stem_of(Path(cell)) or ".dcm" in cell,
    }
    columns = _COLUMNS | {heading_of(name): name for name in further}
    columns |= dict.fromkeys(map(heading_of, scan_columns), "image")
    rows = list(read_table(path, columns, _SYNONYMS, "image", no_progress))
    unfit = [
        column
        for column, test in fits.items()
        if not any(test(cell) for _, row in rows if (cell := _text(row, column)))
    ]
    synonyms, unused = (
        {key: name for key, name in _SYNONYMS.items() if name not in unfit},
        list[str](),
    )
    return list(read_table(path, columns, synonyms, "image", unused.extend)), unused


def number_columns(path: Path) -> dict[str, list[float]]:
    """Return the columns without a usual meaning in which every row has a number."""
    unused = _read_rows(path, {}, ())[1]
    rows = [row for _, row in _read_rows(path, dict.fromkeys(unused, Kind.NUMBER), ())[0]]
    columns = {}
    for name in unused:
        with suppress(UnusableError):
            columns[name] = [parse_number(path, name, _text(row, name)) for row in rows]
    return columns


def list_manifest(
    path: Path,
    cache: Cache,
    reads: Mapping[str, Kind],
    scan_columns: Sequence[str] = (),
) -> Listing:
    """List a manifest's cases. `scan_columns` are further headings for the image column."""
    listing, seen = Listing("manifest"), dict[str, tuple[int, Case]]()
    kinds = _USUAL_INPUTS | dict(reads)
    rows, unused = _read_rows(path, reads, scan_columns)
    if unused:
        found = f"its columns {', '.join(map(repr, unused))} are not read"
        names = ", ".join(dict.fromkeys(["image", "patient", "split", *kinds]))
        fix = f"To use one, rename it to one of {names}, or train with a condition that reads it"
        fix += ": condition=image reads source" * (SOURCE in map(heading_of, unused))
        if absent := [name for name in reads if not any(name in row for _, row in rows)]:
            raise InputError(f"{path} has no {absent[0]} column, and {found}. Rename one of them.")
        listing.findings.append(Finding("unused-column", str(path), found, fix, fatal=False))
    for line, row in rows:
        where, version = f"{path}, line {line}", _text(row, "format_version") or "1"
        check_version(
            where, int(version) if re.fullmatch(r"\d{1,9}", version) else version, FORMAT_VERSION
        )
        try:
            case = _case(path.parent, row, where, cache, kinds, listing.findings)
        except UnusableError as error:
            listing.findings.append(error.finding)
            continue
        first_line, first = seen.setdefault(case.name, (line, case))
        if first is case:
            listing.cases.append(case)
        elif first == case:
            found = f"repeats line {first_line}"
            listing.findings.append(
                Finding("duplicate", where, found, "It counts once", fatal=False)
            )
        else:
            raise InputError(
                f"{where}: {case.name} is also on line {first_line}, with other values. Keep one."
            )
    listing.cases.sort(key=lambda case: case.name)  # Sorting the sheet must not change a run.
    for column in names_of(Kind.CLASS, kinds):
        listing.findings += _near_twins(path, listing.cases, column)
    return listing
