"""Read a file that a reader sends back, also after a spreadsheet has saved it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from unet3d.data.layouts.table import heading_of, read_table
from unet3d.data.numbers import parse_number
from unet3d.evaluation.reading.key import Answer, Key, StudyCase
from unet3d.runtime.console import no_progress
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version

FORMAT_VERSION = 1
CONFIDENCES = range(1, 6)
_NEEDED = ("case", "volume", "answer")
_OPTIONAL = ("reader", "confidence", "note", "format_version")
_COLUMNS = {heading_of(name): name for name in (*_NEEDED, *_OPTIONAL)}
_ANSWERS: dict[str, Answer] = {"real": "real", "synthetic": "synthetic"}
_ROW_IN_ONE_CELL = re.compile(rb'[\r\n]"\d+,"*v[0-9a-f]{8}')


@dataclass(frozen=True)
class Response:
    answer: Answer | None
    confidence: int | None
    note: str


Responses = dict[int, Response]  # By case.


def _text(cell: str) -> str:
    """Take off the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return re.sub(r"^'(?=[=+\-@'])", "", cell)


def _case_of(where: str, row: Mapping[str, str], key: Key) -> StudyCase:
    number = parse_number(where, "case", row.get("case", ""))
    for case in key.cases:
        if (case.case, case.volume) == (number, row.get("volume", "").lower()):
            return case
    raise InputError(
        f"{where}: this study has no case {row['case']} with the volume {row.get('volume', '')!r}. "
        "Give the folder of the study that was read, and leave those two columns as they were."
    )


def _response_of(where: str, row: Mapping[str, str]) -> Response:
    answer, confidence = row.get("answer", "").casefold(), None
    if answer and answer not in _ANSWERS:
        raise InputError(f"{where}: the answer is {answer!r}. Write real, synthetic or nothing.")
    if written := row.get("confidence"):
        if (number := parse_number(where, "confidence", written)) not in CONFIDENCES:
            raise InputError(f"{where}: the confidence is {written!r}. Write 1, 2, 3, 4 or 5.")
        confidence = int(number)
    return Response(_ANSWERS.get(answer), confidence, _text(row.get("note", "")))


def identity_of(reader: str) -> str:
    """Return what all ways to write one name share. The capitals join Turkish's two i's."""
    folded = unicodedata.normalize("NFKC", reader).casefold().upper().casefold()
    return re.sub(r"[\s.\N{COMBINING DOT ABOVE}]", "", folded)


def _read_rows(path: Path, key: Key) -> dict[str, Responses]:
    rows = list(read_table(path, _COLUMNS, {}, "case", no_progress))
    for name in _NEEDED:
        if not any(row.get(name) for _, row in rows):
            raise InputError(
                f"{path} has nothing in a column named {name}. Give a file that the page "
                "downloaded after some cases were answered."
            )
    written = [" ".join(_text(row.get("reader", "")).split()) for _, row in rows]
    spellings: dict[str, str] = {}
    for name, _ in Counter(filter(None, written)).most_common():
        spellings.setdefault(identity_of(name), name)
    names = list(spellings.values()) or [path.stem]
    readers: dict[str, Responses] = {name: {} for name in names}
    for (line, row), name in zip(rows, written, strict=True):
        where = f"{path}, line {line}"
        if version := row.get("format_version"):
            check_version(path, int(parse_number(where, "format_version", version)), FORMAT_VERSION)
        if not name and len(names) > 1:
            raise InputError(
                f"{where}: the reader is blank, and could be {' or '.join(names)}. Fill it in."
            )
        reader = spellings[identity_of(name)] if name else names[0]
        if (case := _case_of(where, row, key).case) in readers[reader]:
            raise InputError(
                f"{where}: {reader} has a second row for case {case}. Keep one, or write whose "
                "it is in the column named reader."
            )
        readers[reader][case] = _response_of(where, row)
    return readers


def read_answers(path: Path, key: Key) -> dict[str, Responses]:
    """Return each reader's responses. A file may hold several readers, or name none."""
    try:
        return _read_rows(path, key)
    except InputError:
        with path.open("rb") as file:
            if not _ROW_IN_ONE_CELL.search(file.read(1 << 16)):
                raise
    raise InputError(
        f"{path} has whole rows in one cell, since a spreadsheet that expects semicolons opened "
        "and saved it. Download it again, or split its first column at the commas."
    )
