"""Choose a run's folder and keep other jobs out of it."""

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

import psutil

from unet3d.errors import InputError
from unet3d.runtime.placement import under_elastic_launcher

_LOCK = ".lock"


def default_run_dir() -> Path:
    """Named after the launcher, which outlives its ranks, so a restart finds the same folder."""
    owner = psutil.Process(os.getppid() if under_elastic_launcher() else os.getpid())
    started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(owner.create_time()))
    return Path("runs") / f"{started}_{owner.pid}"


def lock_run_dir(run_dir: Path) -> int:
    """Return the descriptor that holds the lock. The system frees it however the process ends."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(run_dir / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(
            f"run.dir: cannot write to {run_dir}: {error.strerror}. Choose another folder."
        ) from None
    try:
        # lockf, not flock: it works over NFS, and forked data workers do not inherit it.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        holder = os.read(descriptor, 200).decode(errors="replace")
        os.close(descriptor)
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f"run.dir: the file system of {run_dir} cannot lock files ({error.strerror}). "
                "Choose another one, or mount it with locking on."
            ) from None
        raise InputError(
            f"run.dir: {run_dir} is in use by another job ({holder}). Wait for it, stop it, or "
            "choose another run.dir."
        ) from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    return descriptor
