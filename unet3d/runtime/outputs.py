"""How every verb takes its output: it locks the place, and removes what a killed job left there.

Files are then staged under a partial name, and appear whole (`atomic.py`). Only our own are
replaced (`ownership.py`).
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from unet3d.runtime.atomic import atomic_folder, is_partial, partial_name, remove_partials
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import LOCK, FolderInUseError, FolderLock, NoLocksError
from unet3d.runtime.ownership import LEDGER, Ledger, is_taken

REPORTS_LOCK = f"{LOCK}-reports"
PATIENCE_SECONDS = 30.0  # For a job that only has to write a few files.


def claim_folder(folder: Path, key: str, subfolders: Sequence[str] = ()) -> FolderLock:
    """Keep other jobs out of a folder until the lock is released, as a `with` block does.

    `key` is the flag that named it, and `subfolders` are patterns for those that the verb fills.
    """
    lock = FolderLock(folder.absolute(), key)
    for place in (folder, *(each for pattern in subfolders for each in folder.glob(pattern))):
        remove_partials(place)
    return lock


def claim_files(folder: Path, key: str, names: Sequence[str]) -> AbstractContextManager[object]:
    """Like `claim_folder`, for reports. Their folder may be shared, as with a run that trains.

    Take it only once the work is done. It waits for another job's reports, so that none is lost.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            lock = FolderLock(folder.absolute(), key, REPORTS_LOCK)
        except NoLocksError:  # A report that is lost is worse than two that race.
            (folder / REPORTS_LOCK).unlink(missing_ok=True)
            return nullcontext()
        except FolderInUseError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            remove_partials(folder, names)
            return lock


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, and its empty subfolders, without our hidden helpers."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and not is_partial(path) and any(path.iterdir()):
            yield from _files_in(path)
        elif not is_partial(path) and path.name not in (LOCK, REPORTS_LOCK, LEDGER):
            yield path


def require_empty(folder: Path, verb: str) -> list[Path]:
    """Return what a stopped `new_folder` of this verb has left there. Anything else is refused."""
    if is_taken(folder) and not folder.is_dir():
        raise InputError(f"--out: {folder} exists and is not an empty folder. Choose another.")
    ledger, leftovers = Ledger(folder, verb), []
    for path in _files_in(folder) if folder.is_dir() else ():
        is_ours = (folder / LEDGER).exists() if path.is_dir() else ledger.may_write(path)
        if not is_ours or path.is_symlink():
            raise InputError(
                f"--out: {folder} exists and is not an empty folder: it holds "
                f"{path.relative_to(folder).parts[0]}. Choose another place."
            )
        leftovers.append(path)
    return leftovers


def _clear(folder: Path, verb: str) -> None:
    for path in require_empty(folder, verb):
        if path.is_file():
            path.unlink()
        for emptied in (path, *path.parents):
            if folder in emptied.parents:
                with suppress(OSError):
                    emptied.rmdir()


@contextmanager
def new_folder(folder: Path, verb: str, last: str) -> Iterator[Path]:
    """Yield a place to fill. Its files then move into `folder`, which must still be empty.

    The file named `last` moves last, so that it shows the folder to be whole. Until then, a ledger
    tells a later job which files are ours to clear away.
    """
    with claim_folder(folder, "--out"):
        _clear(folder, verb)
        staged, ledger = partial_name(folder / verb), Ledger(folder, verb)
        try:
            with atomic_folder(staged) as partial:
                yield partial
            require_empty(folder, verb)
            files = filter(Path.is_file, staged.rglob("*"))
            for file in sorted(files, key=lambda each: each == staged / last):
                ledger.move_in(file, folder / file.relative_to(staged))
            (folder / LEDGER).unlink()
        finally:
            remove_partials(folder)
