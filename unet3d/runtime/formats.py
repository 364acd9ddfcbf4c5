"""Versioned JSON records. Everything that unet3d stores carries `format_version`."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet3d.runtime.atomic import write_text
from unet3d.runtime.errors import InputError


class NewerFormatError(InputError):
    """Not damage: the file must be left as it is."""


def check_version(source: object, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{source} has the format version {found!r}, which does not exist.")
    if found > supported:
        raise NewerFormatError(
            f"{source} has format version {found!r}, and this unet3d reads versions up to "
            f"{supported}. Upgrade unet3d."
        )


def _seal(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def record_text(version: int, record: dict[str, Any], sealed: bool = False) -> str:
    """Format a versioned JSON record. A `sealed` one holds a checksum of its own values."""
    record = {"format_version": version, **record}
    return json.dumps(record | ({"seal": _seal(record)} if sealed else {}), indent=1) + "\n"


def write_record(
    path: Path, version: int, record: dict[str, Any], durable: bool = True, sealed: bool = False
) -> None:
    write_text(path, record_text(version, record, sealed), durable)


def read_record(
    path: Path, version: int, keys: Sequence[str] = (), sealed_since: int | None = None
) -> dict[str, Any]:
    """Read a JSON record that must have `keys`, and a checksum from version `sealed_since` on."""
    try:
        record = json.loads(path.read_bytes())
        found, seal = record["format_version"], record.pop("seal", None)
        check_version(path, found, version)
        if (seal is not None or found >= (sealed_since or found + 1)) and seal != _seal(record):
            raise ValueError("its values do not match their checksum")
        if absent := [key for key in keys if key not in record]:
            raise ValueError(f"it lacks {', '.join(absent)}")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is missing or damaged ({cause}). Restore it from a backup."
        ) from None
    del record["format_version"]
    return record
