"""Read a CSV file as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from unet3d.runtime.errors import InputError

_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Those that Excel writes in Western Europe.
_LARGEST_BYTES = 1 << 26
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\x1a]")
_SAVE_AS_CSV = "Save it as CSV (UTF-8)."


def _decode(path: Path) -> str:
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is too large for a table. Point at a CSV file or a folder.")
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not a CSV file. {_SAVE_AS_CSV}")
    # With so small a sample, the first encoding that fits wins. Its statistics misread "€5".
    match = from_bytes(content, steps=1, chunk_size=1, cp_isolation=_ENCODINGS).best()
    if match is None or "\0" in str(match):
        raise InputError(
            f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark. "
            f"{_SAVE_AS_CSV}"
        )
    return str(match)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. {_SAVE_AS_CSV}") from None


def heading_of(cell: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).casefold())


def _columns(cells: list[str], usual: Mapping[str, str], synonyms: Mapping[str, str]) -> list[Any]:
    names = [usual.get(heading_of(cell)) for cell in cells]
    for at, cell in enumerate(cells):
        if names[at] is None and (other := synonyms.get(heading_of(cell))) not in names:
            names[at] = other
    return names


def read_table(
    path: Path,
    columns: Mapping[str, str],
    synonyms: Mapping[str, str],
    required: str,
    on_unused: Callable[[list[str]], object],
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells by column.

    `columns` maps headings to column names, and `synonyms` count where those leave a column out.
    The header is the first row that has the required column; titles above it, blank rows, comments
    and repeats of it are passed over. `on_unused` is told its other headings.
    """
    text = _INVISIBLE.sub("", _decode(path))
    headers = []
    for delimiter in _DELIMITERS:
        for line, cells in _rows(path, text, delimiter):
            names = _columns(cells, columns, synonyms)
            if required in names:
                headers.append((len(set(names) - {None}), delimiter, line, names, cells))
                break
            if line > 50:
                break
    if not headers:
        raise InputError(
            f"{path} has no header row with a column named {required}. Its columns may be: "
            f"{', '.join(dict.fromkeys(columns.values()))}."
        )
    _, delimiter, header_line, names, headings = max(headers, key=lambda header: header[0])
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{path}, line {header_line}: two columns mean {name!r}. Rename one.")
    if unused := [each for each, name in zip(headings, names, strict=True) if each and not name]:
        on_unused(unused)

    for line, cells in _rows(path, text, delimiter):
        if line <= header_line or not any(cells) or cells[0].startswith("# "):
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} headings. Put quotes "
                f"around a value that contains {delimiter!r}."
            )
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if {**synonyms, **columns}.get(heading_of(row.get(required, ""))) != required:
            yield line, row
