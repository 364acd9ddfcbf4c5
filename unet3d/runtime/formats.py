"""Versioned JSON records. Everything that unet3d stores carries `format_version`."""

import json
from pathlib import Path
from typing import Any

from unet3d.errors import InputError
from unet3d.runtime.atomic import write_text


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


def write_record(path: Path, version: int, record: dict[str, Any], durable: bool = True) -> None:
    write_text(path, json.dumps({"format_version": version, **record}, indent=1) + "\n", durable)


def read_record(path: Path, version: int) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        found = record.pop("format_version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is missing or damaged ({error!r}). Restore it from a backup."
        ) from None
    check_version(path, found, version)
    return record
