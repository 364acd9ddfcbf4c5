"""A flat folder, nested folders, one folder a case, and DICOM series."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from unet3d.data.findings import UnusableError
from unet3d.data.formats.dicom.files import is_dicom
from unet3d.data.formats.files import files_of, reading, stem_of
from unet3d.data.formats.records import LABELS
from unet3d.data.layouts.contrasts import Study, join_contrasts, studies_in
from unet3d.data.layouts.dicom import list_dicom
from unet3d.data.layouts.dicom_index import DicomIndex
from unet3d.data.layouts.listing import Listing, note, walk
from unet3d.data.layouts.pairing import is_mask, name_patients, paired
from unet3d.data.preparation.cache import Cache
from unet3d.structs import Case, Finding, Modality

_STRUCTURES = "segmentations"
# KiTS keeps each annotator's masks beside the merged one. In 2021, that was their majority's.
_DRAFTS, _MAJORITY = ("instances", "segmentations", "raw"), "aggregated_MAJ_seg"
# What lies beside scans as a matter of course, and is plainly no patient.
_PAPERWORK = {".txt", ".md", ".json", ".csv", ".tsv", ".yaml", ".yml", ".html", ".ini", ".db"}


def _orphans(files: Sequence[Path]) -> list[Finding]:
    headers = {stem.lower() for file in files if (stem := stem_of(file)) is not None}
    return [
        Finding("truncated", str(file), "has no .hdr file beside it", "Copy the .hdr file too")
        for file in files
        if (match := re.fullmatch(r"(.*)\.img(\.gz)?", file.name.lower()))
        and match[1] not in headers
        and not is_dicom(file)
    ]


def _companions(volumes: Sequence[Path]) -> set[Path]:
    """The files that hold the voxels of a header."""
    found = set()
    for file in (each for each in volumes if re.search(r"(hdr|mhd)(\.gz)?$", each.name.lower())):
        with suppress(UnusableError), reading(file):  # Reported when its scan is read.
            found |= set(files_of(file))
    return found


def _with_series_masks(cases: list[Case]) -> list[Case]:
    """The only mask in a folder belongs to the only series in or below that folder."""
    loose = [case for case in cases if not (case.slices or case.mask) and is_mask(case.image)]
    for mask in loose:
        folder = mask.image.parent
        series = [case for case in cases if case.slices and case.image.is_relative_to(folder)]
        alone = sum(each.image.parent == folder for each in loose) == 1
        if alone and len(series) == 1 and not series[0].mask:
            cases = [
                c.with_mask(mask.image) if c is series[0] else c for c in cases if c is not mask
            ]
    return cases


def _volume_cases(
    root: Path, folder: Path, subfolders: list[str], files: list[Path], studies: Sequence[Study]
) -> list[Case]:
    """Make a case of each scan in a folder, and take its mask folders out of `subfolders`."""
    taken = {file for study in studies for file in (*study.contrasts.values(), study.mask)}
    masks = list(filter(is_mask, files))
    images, mask = [file for file in files if file not in taken], None
    if len(files) == 1 and _STRUCTURES in subfolders:
        mask = folder / _STRUCTURES
        subfolders.remove(_STRUCTURES)
    elif len(files) == 2 and len(masks) == 1 and folder != root:
        images.remove(mask := masks[0])
    own = {file: study.mask for study in studies for file in study.contrasts.values()}
    images = sorted([*images, *own])
    beside = {each: path for each in images if (path := folder / LABELS / each.name).is_file()}
    if beside and LABELS in subfolders:
        subfolders.remove(LABELS)
    return [
        Case(each.relative_to(root).as_posix(), each).with_mask(
            beside.get(each) or own.get(each, mask)
        )
        for each in images
    ]


def _without_drafts(
    folder: Path, subfolders: list[str], files: list[Path], drafts: list[Path]
) -> list[Path]:
    """Move what lies beside a KiTS case's scan and its merged mask to `drafts`."""
    stems = {stem_of(file): file for file in files}
    mask = stems.get("segmentation") or stems.get(_MAJORITY)
    if "imaging" not in stems or mask is None:
        return files
    for name in (each for each in _DRAFTS if each in subfolders):
        subfolders.remove(name)
        drafts.append(folder / name)
    drafts += [file for file in files if file != mask and is_mask(file)]
    return [file for file in files if file == mask or not is_mask(file)]


def _unread(files: Sequence[Path]) -> list[Finding]:
    files = [file for file in files if file.suffix.lower() not in _PAPERWORK]
    kinds = Counter(file.suffix.lower() or "with no extension" for file in files).most_common(5)
    found = f"is in no format that unet3d reads ({', '.join(f'{n} {kind}' for kind, n in kinds)})"
    return note("set-aside", files, found, "If it holds scans, unpack or convert it")


def list_folders(
    root: Path,
    cache: Cache,
    on_file: Callable[[str], object],
    classes: bool = False,
    modality: Modality = Modality.CT,
    channels: Sequence[str] = (),
) -> Listing:
    """List the scans in a tree of folders. With `classes`, each top-level folder is a class."""
    listing, index = Listing("folders"), DicomIndex(cache, on_file)
    studies, drafts = list[Study](), list[Path]()
    for folder, subfolders, files in walk(root, listing.findings):
        on_file(str(folder))
        volumes = [file for file in files if stem_of(file) is not None]
        used = _without_drafts(folder, subfolders, volumes, drafts)
        own, orphans = studies_in(root, used), _orphans(files)
        studies += own
        cases = _volume_cases(root, folder, subfolders, used, own)
        if any(case.mask and case.mask.parent == folder for case in cases):
            listing.layout = "one folder a case"
        listing.cases += cases
        listing.findings += orphans
        known = {*volumes, *_companions(volumes), *(Path(each.subject) for each in orphans)}
        index.add([file for file in files if file not in known])
    listing.cases = paired(listing.cases)
    if index.headers or index.damaged:
        has_scans = not all(is_mask(case.image) for case in listing.cases)
        dicom = list_dicom(root, index, modality, beside_scans=has_scans)
        listing.layout = listing.layout if has_scans else dicom.layout
        listing.cases = _with_series_masks(listing.cases + dicom.cases)
        listing.findings += dicom.findings
        listing.census, listing.modality = dicom.census, dicom.modality
    if listing.cases or listing.findings:
        listing.findings += _unread(index.others)
    found = "holds masks from before they were merged"
    listing.findings += note("set-aside", drafts, found, "The merged mask is used")
    study_uids = {c.name: index.headers[c.slices[0]].study for c in listing.cases if c.slices}
    name_patients(root, listing, study_uids, classes)
    join_contrasts(listing, studies, modality, channels)
    return listing
