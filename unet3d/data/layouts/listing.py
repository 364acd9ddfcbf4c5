"""What a layout yields, and the walk through a folder that the layouts share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from unet3d.structs import Case, Finding

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@dataclass
class Listing:
    layout: str
    cases: list[Case] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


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
