"""A study's key: which of its cases are real. It is never in the page."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, record_text

FORMAT_VERSION = 1
Answer = Literal["real", "synthetic"]


@dataclass(frozen=True)
class StudyCase:
    case: int  # From 1, in the page's order.
    volume: str  # A checksum of its voxels, which the page computes too.
    truth: Answer
    name: str


def code_of(packed: str) -> str:
    """Return the CRC-32 that ends a packed volume, as `reading.js` writes it."""
    return "v" + base64.b64decode(packed[-16:])[-8:-4][::-1].hex()


@dataclass(frozen=True)
class Key:
    seed: int
    cases: Sequence[StudyCase]
    cues: Sequence[str]  # Trivial ways in which the two sides differ.

    def as_text(self) -> str:
        return record_text(FORMAT_VERSION, asdict(self), sealed=True)

    @classmethod
    def read(cls, path: Path) -> "Key":
        record = read_record(path, FORMAT_VERSION, sealed_since=1)
        try:
            return TypeAdapter(cls).validate_python(record)
        except ValidationError:
            raise InputError(
                f"{path} is not the key of a study. Give the study's folder."
            ) from None
