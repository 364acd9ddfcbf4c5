"""Look after the cache's folder: keep it private, and drop the entries that nobody needs.

An entry is all the files whose names begin with one key. A process that uses an entry holds a
shared lock on one byte of the lock file until it ends, and such an entry is never dropped.

An earlier release's cache has no lock file, and is used as it is until an entry is added. Until
then, a process locks the whole folder.
"""

import fcntl
import os
import re
import stat
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from unet3d.runtime.atomic import is_partial
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import NewerFormatError, read_record, write_record

Stamp = tuple[str, int, int]  # A file's real path, its size and the time of its last change.

PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_SOURCES, _SOURCES_VERSION = ".sources.json", 1
_LOCK = ".lock-entries"
_ENTRY_FILE = re.compile(r"([0-9a-f]{32})(\.[\w-]+)*\.(npy|json)")
_UNTRACED_SECONDS = 30 * 24 * 3600  # How long an entry that names no sources may lie unused.


def stamp_of(file: Path) -> Stamp:
    status = file.stat()
    return os.path.realpath(file), status.st_size, status.st_mtime_ns


def has_sources(record: Path) -> bool:
    return record.with_suffix(_SOURCES).exists()


def store_sources(record: Path, files: Sequence[Path]) -> None:
    """Record an entry's source files, apart from its record, which is slow to read if large."""
    sources, path = {"files": [stamp_of(file) for file in files]}, record.with_suffix(_SOURCES)
    write_record(path, _SOURCES_VERSION, sources, durable=False)
    remove_access(path, PRIVATE_FILE)
    if not (lock := record.with_name(_LOCK)).exists():
        lock.touch(PRIVATE_FILE)


def remove_access(path: Path, allowed: int) -> None:
    with suppress(OSError):  # It is another user's, or its file system has no permissions.
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o777 & ~allowed:
            path.chmod(mode & allowed)


def entries_in(folder: Path) -> dict[str, list[Path]]:
    """Return each entry's files, by its key."""
    entries = defaultdict(list)
    for path in sorted(folder.glob("*")):
        if match := _ENTRY_FILE.fullmatch(path.name):
            entries[match[1]].append(path)
    return entries


def size_of(folder: Path) -> int:
    """Return the bytes that the entries take."""
    size = 0
    for file in (file for files in entries_in(folder).values() for file in files):
        with suppress(FileNotFoundError):  # Another job has just dropped it.
            size += file.stat().st_size
    return size


def _is_stale(folder: Path, key: str, files: Sequence[Path]) -> bool:
    """Whether a file that the entry was made from is gone or has changed."""
    try:
        stamps = read_record(folder / f"{key}{_SOURCES}", _SOURCES_VERSION, ["files"])["files"]
        return any([*stamp_of(Path(stamp[0]))] != stamp for stamp in stamps)
    except NewerFormatError:
        return False
    except InputError:  # An earlier release kept no sources.
        with suppress(OSError):
            used = max(max(each.st_atime, each.st_mtime) for each in map(Path.stat, files))
            return time.time() - used > _UNTRACED_SECONDS
        return False
    except OSError:
        return True


class CacheFolder:
    """Get it from `open_folder`: closing a second handle would free this process's locks."""

    def __init__(self, path: Path) -> None:
        self.path, self._held, self._is_announced = path, set[str](), False
        try:
            path.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
            self._whole = self._open(path, os.O_RDONLY)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(
                f"Cannot use the cache {path} ({error.strerror}). A cache is one user's alone. "
                "Set data.cache_dir or XDG_CACHE_HOME to a folder of your own."
            ) from None
        self.is_older = not (path / _LOCK).exists() and bool(entries_in(path))
        self._make_private()

    def _open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags, PRIVATE_FILE)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def _lock(self) -> int:
        return self._open(self.path / _LOCK, os.O_RDWR | os.O_CREAT)

    def _make_private(self) -> None:
        contents = list(self.path.iterdir())
        ours = [p for p in contents if _ENTRY_FILE.fullmatch(p.name) or p.name == _LOCK]
        for file in ours:
            remove_access(file, PRIVATE_FILE)
        if all(map(is_partial, set(contents) - set(ours))):  # Or else it is the user's folder.
            remove_access(self.path, _PRIVATE_FOLDER)

    @property
    def is_removed(self) -> bool:
        return os.fstat(self._whole).st_nlink == 0

    def _set_lock(self, key: str, kind: int) -> None:
        fcntl.lockf(self._lock, kind, 1, int(key[:15], 16))

    def hold(self, key: str) -> None:
        """Keep an entry until this process ends."""
        if not self._is_announced:
            self._is_announced = True
            say(f"Cache: {self.path} keeps private copies of the scans. See `unet3d cache`.")
        self._held.add(key)
        with suppress(OSError):  # Where nothing can be locked, nothing is dropped either.
            if self.is_older:
                fcntl.flock(self._whole, fcntl.LOCK_SH)
            else:
                self._set_lock(key, fcntl.LOCK_SH)

    def _is_held_whole(self) -> bool:
        if self.is_older and self._held:
            return True
        try:
            fcntl.flock(self._whole, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(self._whole, fcntl.LOCK_UN)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _drop(self, is_unwanted: Callable[[str, list[Path]], bool]) -> int:
        if self._is_held_whole():
            return 0
        dropped = 0
        for key, files in entries_in(self.path).items():
            if key not in self._held and is_unwanted(key, files):
                with suppress(OSError):  # Another job holds it.
                    self._set_lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    try:
                        for file in files:
                            file.unlink(missing_ok=True)
                    finally:
                        self._set_lock(key, fcntl.LOCK_UN)
                    dropped += 1
        return dropped

    def drop_stale(self) -> int:
        """Drop the entries whose scans are gone or have changed, and return their number."""
        return self._drop(lambda key, files: _is_stale(self.path, key, files))

    def clear(self) -> int:
        """Drop every entry that no job is using, and return their number."""
        dropped = self._drop(lambda key, files: True)
        with suppress(OSError):  # What a killed job left half written, once no job is running.
            if not (self._held or self._is_held_whole()):
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for partial in filter(is_partial, self.path.iterdir()):
                    partial.unlink(missing_ok=True)
                fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return dropped


_opened = lru_cache(maxsize=16)(CacheFolder)


def open_folder(path: Path) -> CacheFolder:
    if _opened(path := path.absolute()).is_removed:
        _opened.cache_clear()
    return _opened(path)
