"""Whether a folder of samples may be sent to somebody, file by file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from unet3d.evaluation.privacy.memorisation import Match, Screening
from unet3d.evaluation.scans import Scan

_UNKNOWN = "is no sample and belongs to none, so it may be a patient's"


@dataclass(frozen=True)
class FolderFile:
    name: str
    samples: Collection[str] | None  # Those that it shows or describes. None if it is unknown.


def _objection(sample: Scan, match: Match) -> str | None:
    if match.flagged:
        return f"{'holds a' if match.is_sure else 'may hold a'} copy of {match.nearest}"
    if sample.origin.voxels == "derived":
        return "was made from a patient's scan, or by a model that copies"
    if sample.origin.is_sample and sample.origin.follows_patient:
        return "follows a patient's contours"
    return None


def objections(
    files: Sequence[FolderFile], samples: Sequence[Scan], copies: Screening
) -> dict[str, str | None]:
    """Return why each file must not be sent, or None if nothing speaks against it."""
    scans = {scan.name: scan for scan in samples}
    by_sample = {match.name: _objection(scans[match.name], match) for match in copies.matches}
    # In the order of the matches, so that a picture of several samples gets the gravest reason.
    reasons = {name: reason for name, reason in by_sample.items() if reason}
    found: dict[str, str | None] = {}
    for file in files:
        if file.samples is None:
            found[file.name] = _UNKNOWN
        else:
            found[file.name] = next((reasons[n] for n in reasons if n in file.samples), None)
    return found
