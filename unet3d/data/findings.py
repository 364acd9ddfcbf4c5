"""How a reader says that a file cannot be used, and how many such findings are told."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from unet3d.runtime.errors import InputError, bullet_list
from unet3d.structs import Finding

MAX_VOXELS = 1024 * 1024 * 3000
DEFLATE_MAX_RATIO = 1032
UNPLACED = "neither"  # As `trust`, it reads the voxels of a file that has no orientation.
EXPORT_AGAIN = "Copy or export the file again"
OR_NO_CT = ", or MRI or PET"
_MOST_TOLD, _MOST_NAMED = 3, 8  # Of one cause: the findings told one by one, and the files named.
_PARTICULARS = re.compile(r"'[^' ]*'|\S*[\d/]\S*")


class UnusableError(InputError):
    def __init__(self, code: str, subject: object, found: str, fix: str) -> None:
        self.finding = Finding(code, str(subject), found, fix)
        super().__init__(str(self.finding))


def show_some(subjects: Sequence[object], shown: int) -> str:
    more = f" and {len(subjects) - shown:,} more" if len(subjects) > shown else ""
    return ", ".join(map(str, subjects[:shown])) + more


def _as_another_modality(findings: Sequence[Finding]) -> Sequence[Finding]:
    """Scans that would each need another remedy to become CT are most likely no CT."""
    doubtful = [each for each in findings if each.found.endswith(OR_NO_CT)]
    if len({each.fix for each in doubtful}) <= _MOST_TOLD:
        return findings
    found = "the values are not HU, and no one offset or scale explains them"
    fix = "Say mr or pet in data.modality. If they are CT, export them again in HU"
    return [replace(each, found=found, fix=fix) if each in doubtful else each for each in findings]


def by_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Make one of many findings that differ only in their files and their numbers."""
    causes, told = defaultdict(list), []
    for each in _as_another_modality(list(findings)):
        causes[each.code, each.fatal, _PARTICULARS.sub("", each.found), each.fix].append(each)
    for first, *others in causes.values():
        if len(others) < _MOST_TOLD:
            told += [first, *others]
            continue
        subject = show_some([each.subject for each in (first, *others)], _MOST_NAMED)
        is_same = all(each.found == first.found for each in others)
        found = first.found if is_same else f"{first.found}, and likewise for the others"
        told.append(replace(first, subject=subject, found=found))
    return told


def problems_in(root: object, errors: Sequence[Finding]) -> InputError:
    lines = [str(finding) for finding in by_cause(errors)]
    return InputError(
        f"{root} has {len(errors)} problems:\n{bullet_list(lines, len(lines))}\n"
        "Mend them, or leave these cases out with data.on_error=skip."
    )


def show_shape(shape: Sequence[int]) -> str:
    return "x".join(str(size) for size in shape)


def check_dimensions(path: object, shape: Sequence[int]) -> None:
    """Refuse, from the header alone, whatever is not one volume of a sane size."""
    if any(size < 1 for size in shape):
        raise UnusableError(
            "unreadable", path, f"the header gives the size {show_shape(shape)}", EXPORT_AGAIN
        )
    if math.prod(shape) > MAX_VOXELS:
        raise UnusableError(
            "too-large",
            path,
            f"the header claims {show_shape(shape)} voxels, more than 1024x1024x3000",
            "Export it again if the header is damaged, or crop the scan",
        )
    if math.prod(shape[3:]) > 1:
        raise UnusableError(
            "not-3d",
            path,
            f"has the size {show_shape(shape)}, a series of volumes",
            "Save each volume as its own file",
        )


def check_holds(path: object, claimed_bytes: int, held_bytes: int) -> None:
    if held_bytes < claimed_bytes:
        found = f"holds fewer than the {claimed_bytes:,} bytes that its header claims"
        raise UnusableError("truncated", path, found, EXPORT_AGAIN)


def no_orientation(path: object, reason: str) -> UnusableError:
    found = f"{reason}, so left and right are unknown"
    return UnusableError("no-orientation", path, found, "Convert it again from the original DICOM")


def not_scalar(path: object, kind: str) -> UnusableError:
    fix = "Export the CT values themselves, one number a voxel"
    return UnusableError("not-scalar", path, f"holds {kind} voxels", fix)
