"""Which files are ours to replace: those whose checksum one of our records holds.

Samples have a record each. Every other output is listed in its folder's ledger.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from unet3d.runtime.atomic import atomic_file, encoded
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version

FORMAT_VERSION = 1
LEDGER = ".unet3d-files.jsonl"


def checksum(path: Path) -> str:
    """That of a folder, such as a DICOM series, covers all in it but the system's hidden files."""
    if path.is_dir():
        inside = [[each.name, checksum(each)] for each in sorted(path.glob("[!.]*"))]
        return hashlib.sha256(json.dumps(inside).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_taken(path: Path) -> bool:
    """A link that leads nowhere is somebody's file too."""
    return path.exists() or path.is_symlink()


def matches(path: Path, *recorded: str | None) -> bool:
    return (path.is_file() or path.is_dir()) and checksum(path) in recorded


def keep_copy(path: Path) -> Path:
    """Copy a file or folder of ours that has no checksum, and so may hold the user's edits."""
    names = (path.with_name(f".{path.name}.replaced-{number}") for number in count(1))
    copy = next(each for each in names if not is_taken(each))
    with atomic_file(copy) as partial:
        if path.is_dir():
            shutil.copytree(path, partial)
        else:
            shutil.copyfile(path, partial)
    return copy


def page_mark(verb: str) -> str:
    """How each of this verb's HTML pages begins."""
    return f'<!doctype html>\n<meta name="generator" content="unet3d {verb},'


def is_page_of(verb: str, path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(page_mark(verb).encode())


def require_writable(folder: Path, key: str) -> None:
    """Refuse now what would fail after the work. `key` is the flag or config key."""
    existing = next(filter(is_taken, (folder, *folder.absolute().parents)))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"{key}: cannot write to {folder} ({error.strerror}). Choose another place."
        ) from None


@dataclass(frozen=True)
class Ledger:
    """What one verb has written in a folder.

    A line is added before its file appears, so a kill between the two disowns nothing. A file that
    is in no ledger is ours only if `recognises` says so from its content.
    """

    folder: Path
    verb: str
    recognises: Callable[[Path], bool] = lambda path: False

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def checksums(self, path: Path) -> list[str]:
        """Return the checksum of every version of this file that the verb wrote."""
        ledger, found = self.folder / LEDGER, []
        quoted = json.dumps(self._name(path)).encode()
        for line in ledger.read_bytes().splitlines() if ledger.is_file() else ():
            if quoted in line:
                with suppress(json.JSONDecodeError, UnicodeError):  # A kill may have cut it short.
                    entry = json.loads(line)
                    check_version(ledger, entry.get("format_version"), FORMAT_VERSION)
                    if (entry.get("file"), entry.get("verb")) == (self._name(path), self.verb):
                        found.append(entry.get("sha256"))
        return found

    def may_write(self, path: Path) -> bool:
        if not is_taken(path):
            return True
        if recorded := self.checksums(path):
            return matches(path, *recorded)
        return path.is_file() and self.recognises(path)

    def require(self, path: Path, key: str) -> None:
        if not self.may_write(path):
            if self.checksums(path):
                reason = f"has been changed since `unet3d {self.verb}` wrote it"
            else:
                reason = f"was not written by `unet3d {self.verb}`"
            raise InputError(
                f"{key}: {path} exists and {reason}, so it is never replaced. Move it, or choose "
                "another place."
            )

    def spare_name(self, path: Path, replace_own: bool) -> Path:
        """`path`, or else the first of NAME_2, NAME_3 and so on that is free."""
        numbered = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in count(1))
        return next(filter(self.may_write if replace_own else lambda p: not is_taken(p), numbered))

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yield a path to write. It then takes the place of `path`, unless that is not ours."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as partial:
            yield partial
            self.require(path, "Cannot write")
            if path.exists() and not self.checksums(path):
                keep_copy(path)
            self._enter(path, checksum(partial))

    def move_in(self, file: Path, path: Path) -> None:
        """Move a finished file into place, and record it as the verb's own."""
        self.require(path, "Cannot write")
        self._enter(path, checksum(file))
        path.parent.mkdir(parents=True, exist_ok=True)
        file.replace(path)

    def adopt(self, path: Path) -> None:
        """Count the file as ours. Only for one of which the caller has kept a copy."""
        self._enter(path, checksum(path))

    def _enter(self, path: Path, sha256: str) -> None:
        entry = {"file": self._name(path), "verb": self.verb, "sha256": sha256}
        with (self.folder / LEDGER).open("a") as ledger:
            ledger.write("\n" + json.dumps({"format_version": FORMAT_VERSION, **entry}))

    def write_text(self, path: Path, text: str) -> None:
        with self.writing(path) as partial:
            partial.write_bytes(encoded(text))
