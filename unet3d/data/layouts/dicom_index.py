"""The headers of a folder's DICOM files, read once and then cached."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unet3d.data.findings import UnusableError
from unet3d.data.formats.dicom.files import is_dicom, open_dataset, parsing
from unet3d.data.formats.dicom.headers import Header, header_of
from unet3d.data.formats.files import check_is_content, reading
from unet3d.data.preparation.cache import Cache
from unet3d.runtime.console import no_progress
from unet3d.structs import Finding

_KEY = "DICOM headers 4"  # Change it with what `Header` holds.


def _entry(file: Path) -> dict[str, Any]:
    try:
        with reading(file):
            if not is_dicom(file):
                return {}
            check_is_content(file)
            with parsing(file):
                return {"header": asdict(header_of(open_dataset(file, pixels=False)))}
    except UnusableError as error:
        return {"damage": [error.finding.code, error.finding.found, error.finding.fix]}


@dataclass
class DicomIndex:
    cache: Cache | None
    on_file: Callable[[str], object] = no_progress
    headers: dict[Path, Header] = field(default_factory=dict)
    damaged: dict[Path, Finding] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)  # These are not DICOM.

    def _read(self, files: Sequence[Path]) -> list[dict[str, Any]]:
        entries = []
        for file in files:
            self.on_file(str(file))
            entries.append(_entry(file))
        return entries

    def add(self, files: Sequence[Path]) -> "DicomIndex":
        """Index the headers of one folder's files."""
        present = [file for file in files if os.path.exists(file)]  # noqa: PTH110 - never raises
        if self.cache and present:
            entries = self.cache.remember(present, _KEY, lambda: self._read(present))
        else:
            entries = self._read(present)
        known = dict(zip(present, entries, strict=True))
        for file in files:
            entry = known.get(file)
            if entry is None or "damage" in entry:  # Its permissions may have been mended since.
                entry = _entry(file)
            if "header" in entry:
                self.headers[file] = Header.from_json(entry["header"])
            elif "damage" in entry:
                code, found, fix = entry["damage"]
                self.damaged[file] = Finding(code, str(file), found, f"{fix}, or remove it")
            else:
                self.others.append(file)
        return self
