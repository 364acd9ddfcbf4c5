"""Writes that either finish or leave the previous contents whole."""

import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from unet3d.runtime.permissions import restrict

_PARTIAL = ".partial-"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(partial: Path) -> None:
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    return bool(re.fullmatch(rf"{re.escape(_PARTIAL)}[0-9a-f]{{12}}(\W.*)?", path.name, re.DOTALL))


def _tag(path: Path) -> str:
    """Return four digits that all partial names of one file share."""
    if is_partial(path):
        return path.name.removeprefix(_PARTIAL)[:4]
    return f"{zlib.crc32(os.fsencode(path.name)) % 2**16:04x}"


def partial_name(path: Path) -> Path:
    # Keeps the extensions, which some writers read, and stays short for any `path`.
    extensions = "".join(path.suffixes[-2:])[-20:]
    ending = extensions[extensions.find(".") :] if "." in extensions else ""
    return path.with_name(f"{_PARTIAL}{_tag(path)}{uuid.uuid4().hex[:8]}{ending}")


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, or to make a folder at. It replaces `path` if the block ends well."""
    partial = partial_name(path)
    try:
        yield partial
        restrict(partial)  # A folder's default access list overrules the umask.
        for written in (*partial.glob("*"), partial) if durable else ():
            _sync(written)
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):
            error.filename = str(path)  # A failed write names no file, or one that is gone.
        raise
    finally:
        _discard(partial)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It appears at `path` whole, or file by file if `path` exists."""
    # Inside an empty one, since that may be a link to another disk, or a mount point.
    partial = partial_name(path / "_" if path.is_dir() and not any(path.iterdir()) else path)
    partial.mkdir(parents=True)
    try:
        yield partial
        restrict(partial)  # It may be older than the reading of the scans.
        contents = sorted(partial.rglob("*"))
        for file in filter(Path.is_file, contents):
            # safetensors makes its files private whatever the umask, which locks colleagues out.
            file.chmod(partial.stat().st_mode & 0o666)
        for entry in [*contents, partial]:
            _sync(entry)
        if path.exists():
            for file in filter(Path.is_file, contents):
                target = path / file.relative_to(partial)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        else:
            partial.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_file(path, durable) as partial:
        partial.write_bytes(encoded(text))


def remove_folder(path: Path) -> None:
    """Delete a folder so that a kill halfway leaves nothing under its name."""
    shutil.rmtree(path.rename(partial_name(path)), ignore_errors=True)


def remove_partials(folder: Path, names: Sequence[str] | None = None) -> None:
    """Delete what killed writers left, of any file or of these. No other job may be writing it."""
    tags = {_tag(folder / name) for name in names or ()}
    for path in filter(is_partial, folder.glob(f"{_PARTIAL}*")):
        if names is None or _tag(path) in tags:
            _discard(path)
