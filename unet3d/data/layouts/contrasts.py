"""Files that are the contrasts of one study, as in BraTS: `NAME-t1n`, `NAME-t2f` and `NAME-seg`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.pairing import is_mask
from unet3d.data.modality import is_contrast, modality_named
from unet3d.structs import Case, Modality

_BRATS_PATIENT = re.compile(r"(BraTS-[A-Za-z-]+-\d{5})-\d{3}")  # Then comes the time point.


@dataclass(frozen=True)
class Study:
    name: str  # Its folder in the cohort, and what its files' names begin with.
    contrasts: dict[str, Path]
    mask: Path | None

    def file_of(self, contrast: str) -> Path | None:
        files = {name.casefold(): file for name, file in self.contrasts.items()}
        return files.get(contrast.casefold())


def _parts(file: Path) -> tuple[str, str]:
    """Return a name's last word, after what comes before it."""
    stem = stem_of(file) or ""
    before, _, last = stem.replace("_", "-").rpartition("-")
    return stem[: len(before)], last


def studies_in(root: Path, files: Sequence[Path]) -> list[Study]:
    """Group the volumes of one folder into studies, each with its contrasts and its mask."""
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    masks = [file for file in files if is_mask(Path(f"{_parts(file)[1]}.nii"))]
    for file in files:
        prefix, last = _parts(file)
        if is_contrast(last) and not is_mask(file):
            groups[prefix][last] = file
    studies = []
    for prefix, contrasts in groups.items():
        is_alone = len(contrasts) + len(masks) == len(files)
        own = masks if is_alone else [mask for mask in masks if _parts(mask)[0] == prefix]
        # One that is named after a single contrast is that one's alone.
        own = [mask for mask in own if _parts(mask)[0] not in map(stem_of, contrasts.values())]
        if len(contrasts) > 1:
            name = (files[0].parent.relative_to(root) / prefix).as_posix()
            studies.append(Study(name, contrasts, own[0] if len(own) == 1 else None))
    return studies


def _patient(study: Study, case: Case) -> str:
    found = _BRATS_PATIENT.search(study.name)
    return found[1] if found else case.patient or study.name


def join_contrasts(
    listing: Listing, studies: Sequence[Study], modality: Modality, channels: Sequence[str]
) -> None:
    """With `channels`, each study becomes one case. Without, each scan of `modality` stays one."""
    if not studies:
        return
    owners = {file: (study, name) for study in studies for name, file in study.contrasts.items()}
    kinds = {modality_named(name) for _, name in owners.values()}
    has_channels = bool(channels) and any(study.file_of(channels[0]) for study in studies)
    # Among other scans, a file of the wrong modality is likelier a mistake, and stays to be named.
    is_pure = all(case.image in owners for case in listing.cases)
    may_be_visits = {name.casefold() for _, name in owners.values()} == {"t1", "t2"}
    if is_pure and not may_be_visits:
        listing.layout = "a file for each contrast"
        listing.modality = next(iter(kinds)) if len(kinds) == 1 else None
        if len({tuple(study.contrasts) for study in studies}) == 1:
            listing.channels = list(studies[0].contrasts)
    listed, listing.cases, unused = listing.cases, [], []
    for case in listed:
        if case.image not in owners:
            listing.cases.append(case)
            continue
        study, contrast = owners[case.image]
        if has_channels:
            files = {name: file for name in channels if (file := study.file_of(name))}
            is_scan = case.image == files.pop(channels[0], None)
        else:
            is_other = is_pure and modality in kinds and modality_named(contrast) is not modality
            files, is_scan = {}, not is_other
        if is_scan:
            images = {**case.images, **files}
            listing.cases.append(replace(case, images=images, patient=_patient(study, case)))
        elif case.image not in files.values() or not study.file_of(channels[0]):
            unused.append(case.image)
    fix = "To use it, name it in data.channels, or its modality in data.modality"
    listing.findings += note("unused-channel", unused, "is a contrast that is not used", fix)
