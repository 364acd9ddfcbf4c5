"""What a layout yields, and the walk through a folder that the layouts share."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unet3d.data.findings import show_some
from unet3d.structs import Case, Finding, Modality

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@dataclass
class Listing:
    layout: str
    cases: list[Case] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    census: str = ""  # What became of the DICOM files, in one line.
    twins: list[tuple[str, str]] = field(default_factory=list)  # Cases that are one acquisition.
    structures: list[str] | None = None  # The labels, if the masks themselves name them.
    declared: set[int] | None = None  # The label values that dataset.json allows.
    modality: Modality | None = None  # What DICOM tags or dataset.json say of the scans.
    channels: list[str] = field(default_factory=list)  # All that every case has.
    regions: dict[str, list[int]] = field(default_factory=dict)  # Each with its label values.
    region_order: list[int] = field(default_factory=list)  # The value that each region paints.
    generated: set[str] = field(default_factory=set)  # The cases that a model made, used or not.
    test_marks: dict[str, str] = field(default_factory=dict)  # What says that a case is for tests.


def note(
    code: str, subjects: Sequence[object], found: str, fix: str, shown: int = 1
) -> list[Finding]:
    """One finding for any number of files, so that none is passed over in silence."""
    return [Finding(code, show_some(subjects, shown), found, fix, fatal=False)] if subjects else []


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def walk(root: Path, findings: list[Finding]) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """Like `os.walk`, but sorted, without system files, and through each linked folder once."""

    def unreadable(error: OSError) -> None:
        found = f"cannot be listed ({error.strerror})"
        findings.append(Finding("unreadable", str(error.filename), found, "Check its permissions"))

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield (
            Path(folder),
            subfolders,
            [Path(folder, name) for name in sorted(filter(_is_visible, names))],
        )
