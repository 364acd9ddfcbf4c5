"""Read the files that readers send back, also after a spreadsheet has saved them."""

import re
from collections.abc import Mapping, Sequence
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
_NEEDED = ("case", "volume", "answer", "confidence")
_COLUMNS = {heading_of(name): name for name in (*_NEEDED, "reader", "note", "format_version")}
_ANSWERS: dict[str, Answer] = {"real": "real", "synthetic": "synthetic"}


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
    number = parse_number(where, "case", row["case"])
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


def _read_file(path: Path, key: Key) -> dict[str, Responses]:
    rows = list(read_table(path, _COLUMNS, {}, "case", no_progress))
    for name in _NEEDED:
        if not any(row.get(name) for _, row in rows):
            raise InputError(
                f"{path} has nothing in a column named {name}. Give a file that the page "
                "downloaded after some cases were answered."
            )
    readers: dict[str, Responses] = {}
    for line, row in rows:
        where = f"{path}, line {line}"
        if version := row.get("format_version"):
            check_version(path, int(parse_number(where, "format_version", version)), FORMAT_VERSION)
        reader, case = _text(row.get("reader", "")) or path.stem, _case_of(where, row, key).case
        if case in readers.setdefault(reader, {}):
            raise InputError(f"{where}: {reader} has a second row for case {case}. Keep one.")
        readers[reader][case] = _response_of(where, row)
    return readers


def read_answers(paths: Sequence[Path], key: Key) -> dict[str, Responses]:
    """Return each reader's responses. A file may hold several readers."""
    readers: dict[str, Responses] = {}
    files: dict[str, Path] = {}
    for path in paths:
        for reader, responses in _read_file(path, key).items():
            if reader.casefold() in files:
                raise InputError(
                    f"{files[reader.casefold()]} and {path} both hold answers of {reader}. Give "
                    "only the later one, or change a name if they are two people."
                )
            readers[reader], files[reader.casefold()] = responses, path
    return readers
