"""The tables and lists that a data set keeps beside its scans, and the cases that they name."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.table import heading_of
from unet3d.structs import Case

Row = dict[str, str]  # By its columns' plain headings.

_LIST_NAME = re.compile(
    r"meta|split|data|list|cases|participants|patients|subjects|mapping|manifest|test|val", re.I
)
_LARGEST_BYTES = 1 << 26


def _plain(entry: str) -> str:
    """Return a path or an ID without its extension and nnU-Net's channel number."""
    path = Path(entry.strip().replace("\\", "/"))
    return (path.parent / (stem_of(path) or path.name).removesuffix("_0000")).as_posix()


def _aliases(image: Path, folder: Path) -> set[str]:
    """Return what a list in `folder` may call a scan: any run of the names in its path."""
    parts = _plain(str(image.relative_to(folder))).split("/")
    runs = (parts[start:end] for end in range(len(parts) + 1) for start in range(end))
    return {_plain(str(image)), *map("/".join, runs)}


def _records(content: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects in a JSON list, or those that an object holds under their names."""
    for key, entry in content.items() if isinstance(content, dict) else enumerate(content):
        if isinstance(entry, dict):
            yield {"key": key, **entry}


@dataclass(frozen=True)
class CaseList:
    """A file that cannot be read as a list is some other paperwork, and has no content."""

    file: Path
    names: dict[str, list[str]]  # The cases that each alias may mean.

    @cached_property
    def text(self) -> str:
        with suppress(OSError):
            if self.file.is_file() and self.file.stat().st_size <= _LARGEST_BYTES:
                content = self.file.read_bytes()
                is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
                return content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
        return ""

    @property
    def is_json(self) -> bool:
        return self.file.suffix.lower() == ".json"

    def sections(self) -> dict[str, Any]:
        """Return a JSON file's keys with their values. A bare list is one section."""
        with suppress(ValueError, RecursionError):
            content = json.loads(self.text)
            return content if isinstance(content, dict) else {"": content}
        return {}

    def rows(self) -> list[Row]:
        records: list[dict[str, Any]] = []
        if self.is_json:
            sections = self.sections()
            parts = (each for each in (sections, *sections.values()) if type(each) in (dict, list))
            records = [record for part in parts for record in _records(part)]
        elif lines := self.text.splitlines():
            with suppress(csv.Error):
                delimiter = max(",;\t", key=lines[0].count)
                records = list(csv.DictReader(lines, delimiter=delimiter, restval=""))
        return [{heading_of(k): str(v) for k, v in each.items() if k} for each in records]

    def meant_by(self, entry: str) -> list[str]:
        return self.names.get(_plain(entry), [])

    def naming_column(self, rows: Sequence[Row], headings: Collection[str]) -> str:
        """Return the first of the columns that name most cases."""

        def count(heading: str) -> int:
            return len(self.names.keys() & {_plain(row[heading]) for row in rows if heading in row})

        return max(headings, key=count)


def _files_in(folder: Path, is_above_root: bool) -> Iterator[Path]:
    """A folder above the scans may hold other projects' tables, so there the name must fit."""
    for file in sorted([*folder.glob("[!.]*.*"), *folder.glob("[Ss]plit*/[!.]*.*")]):
        suffix = file.suffix.lower()
        is_table = suffix in (".csv", ".tsv")
        is_named = (is_table or suffix in (".json", ".txt")) and _LIST_NAME.search(file.stem)
        if is_named or (is_table and not is_above_root):
            yield file


def lists_of(root: Path, cases: Sequence[Case]) -> Iterator[CaseList]:
    """Yield the lists in every folder from the one above `root` down to the scans."""
    root, inside = Path(os.path.normpath(root.absolute())), dict[Path, dict[str, Path]]()
    for case in cases:
        image = Path(os.path.normpath(case.image.absolute()))
        for folder in image.parents:
            if folder.is_relative_to(root.parent):
                inside.setdefault(folder, {})[case.name] = image
    for folder, images in inside.items():
        files, names = list(_files_in(folder, folder == root.parent)), dict[str, list[str]]()
        for name, image in images.items() if files else ():
            for alias in _aliases(image, folder):
                names.setdefault(alias, []).append(name)
        yield from (CaseList(file, names) for file in files)
