"""Choose a job's folder, keep other jobs out of it, and leave nothing behind if it is not used."""

import errno
import fcntl
import os
import re
import shutil
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from unet3d.runtime.errors import InputError
from unet3d.runtime.ownership import is_taken
from unet3d.runtime.permissions import note_output
from unet3d.runtime.placement import under_elastic_launcher

LOCK, _BOARDS = ".lock", ".watchdog"


class NoLocksError(InputError):
    """The file system cannot lock files."""


class FolderInUseError(InputError):
    """Another job holds the lock."""


def default_run_dir() -> Path:
    """Named after the launcher, which outlives its ranks, so a restart finds the same folder."""
    owner = psutil.Process(os.getppid() if under_elastic_launcher() else os.getpid())
    started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(owner.create_time()))
    return Path("runs") / f"{started}_{owner.pid}"


def require_utf8(path: Path, key: str) -> None:
    """safetensors and TensorBoard take no other paths."""
    if re.search("[\ud800-\udfff]", str(path.absolute())):
        raise InputError(f"{key}: the path {path.absolute()} is not UTF-8. Rename that folder.")


class FolderLock:
    """The system frees it however the process ends. `key` is the flag or key that named it."""

    def __init__(self, folder: Path, key: str, name: str = LOCK) -> None:
        self.folder, self._key, self._path = folder, key, folder / name
        self.created = [each for each in (folder, *folder.parents) if not is_taken(each)]
        while not self._take():
            os.close(self._descriptor)
        note_output(folder, *self.created[:1])
        with suppress(OSError):  # It only names the holder. A full disk shows at the next write.
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _take(self) -> bool:
        """Return False if the last holder removed the file in the meantime."""
        folder, key = self.folder, self._key
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(
                f"{key}: cannot write to {folder}: {error.strerror}. Choose another folder."
            ) from None
        holder = os.pread(self._descriptor, 200, 0).decode(errors="replace")
        problem, kind = (
            f"{self._path} is another program's file. Choose another folder.",
            InputError,
        )
        if re.fullmatch(r"(process \d+ on \S*)?", holder):
            try:
                # lockf, not flock: it works over NFS, and forked data workers do not inherit it.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return os.fstat(self._descriptor).st_nlink > 0
            except OSError as error:
                problem = (
                    f"the file system of {folder} cannot lock files ({error.strerror}). Choose "
                    "another one, or mount it with locking on."
                )
                kind = NoLocksError
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    kind = FolderInUseError
                    problem = (
                        f"{folder} is in use by another job ({holder}). Wait for it, stop it, or "
                        f"choose another {key}."
                    )
        os.close(self._descriptor)
        raise kind(f"{key}: {problem}")

    def _remove_boards(self) -> None:
        for board in self.folder.glob(f"{_BOARDS}/*"):
            if re.fullmatch("[0-9a-f]{32}", board.name):
                with suppress(OSError):  # Renamed first, since guards may still be posting to it.
                    shutil.rmtree(board.rename(board.with_name(uuid.uuid4().hex)))

    def new_board(self) -> Path:
        """An empty folder through which the ranks' watchdogs talk."""
        self._remove_boards()
        board = self.folder / _BOARDS / uuid.uuid4().hex
        board.mkdir(parents=True)
        note_output(self.folder, board.parent)
        return board

    def release(self) -> None:
        """Release the lock, and remove the folders that taking it created if they are empty."""
        folders = self.created
        if self._path.name == LOCK:  # Under another lock, the boards may be a running job's.
            self._remove_boards()
            folders = [self.folder / _BOARDS, *folders]
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        for folder in folders:
            with suppress(OSError):
                folder.rmdir()


def checkpoint_steps(run_dir: Path) -> list[int]:
    """Return the steps for which the run has a checkpoint, in ascending order."""
    steps = []
    for path in run_dir.glob("checkpoints/*"):
        if match := re.fullmatch(r"step-(\d{8,})", path.name):
            steps.append(int(match[1]))
    return sorted(steps)
