"""Keep what a command writes as private as the scans and the models that it reads.

Readers report each file with `note_input`. The process's umask is then tightened to match, and so
are the outputs that the command has already made. This holds only within `private_outputs`, which
the command line enters, so a program that imports unet3d keeps its own umask.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

_NO_GROUP = -1  # Stands for a file or folder that lets only its owner in.
_READ, _ENTER = 0o044, 0o011  # For the group and for others.
_OTHERS, _ALL_BUT_OWNER = 0o007, 0o077


@dataclass
class _Command:
    groups: set[int] = field(default_factory=set)  # To read every input, one must be in all these.
    places: set[Path] = field(default_factory=set)  # The folders that it writes in.
    outputs: set[Path] = field(default_factory=set)  # The files and folders that are wholly ours.
    passed: set[Path] = field(default_factory=set)  # The folders above its inputs.
    lock: threading.Lock = field(default_factory=threading.Lock)  # Scans are read in threads.

    def forbidden(self, group: int) -> int:
        """Return the permissions that a file of this group must not have."""
        if not self.groups:
            return 0
        return _OTHERS if self.groups == {group} else _ALL_BUT_OWNER


_commands: list[_Command] = []


@contextmanager
def private_outputs() -> Iterator[None]:
    umask = os.umask(_ALL_BUT_OWNER)
    os.umask(umask)
    _commands.append(_Command())
    try:
        yield
    finally:
        _commands.pop()
        os.umask(umask)


def _has_access_list(path: Path) -> bool:
    with suppress(OSError, AttributeError):  # Only Linux has the call.
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _required_group(path: Path, access: int) -> set[int]:
    """Return the group that one must be in for this access, or nothing if everybody has it."""
    status = path.stat()
    if status.st_mode & access == access:
        return set()
    # With an access list, the group's bits may stand for some named user.
    for_group = access & stat.S_IRWXG
    is_for_group = status.st_mode & for_group == for_group and not _has_access_list(path)
    return {status.st_gid if is_for_group else _NO_GROUP}


def _group_of_new_files(folder: Path) -> int:
    with suppress(OSError):
        if (status := folder.stat()).st_mode & stat.S_ISGID:
            return status.st_gid
    return os.getegid()


def restrict(path: Path) -> None:
    """Take from a file or folder of ours, and from all in it, what the inputs do not grant."""
    for command in (each for each in _commands if each.groups):
        for each in () if path.is_symlink() else (path, *path.rglob("*")):
            with suppress(OSError):  # It is gone, or its file system has no permissions.
                status = each.lstat()
                excess = status.st_mode & command.forbidden(status.st_gid)
                if excess and not stat.S_ISLNK(status.st_mode):
                    each.chmod(stat.S_IMODE(status.st_mode) & ~excess)


def _tighten(command: _Command) -> None:
    umask = os.umask(_ALL_BUT_OWNER)
    umask |= _OTHERS if command.groups else 0
    umask |= _ALL_BUT_OWNER if _NO_GROUP in command.groups else 0
    for place in command.places:
        umask |= command.forbidden(_group_of_new_files(place))
    os.umask(umask)
    for output in command.outputs:
        restrict(output)


def note_input(*paths: Path) -> None:
    """From now on, nobody may read an output who cannot read these files or folders."""
    for command in _commands:
        with command.lock:
            before = len(command.groups)
            for path in () if _NO_GROUP in command.groups else paths:
                with suppress(OSError):  # Its reader says so.
                    real = Path(os.path.realpath(path))
                    command.groups |= _required_group(real, _READ | _ENTER * real.is_dir())
                    for folder in set(real.parents) - command.passed:
                        command.groups |= _required_group(folder, _ENTER)
                        command.passed.add(folder)
            if len(command.groups) > before:
                _tighten(command)


def note_output(folder: Path, *own: Path) -> None:
    """The command writes in `folder`. `own` are the paths that hold nothing of the user's."""
    for command in _commands:
        with command.lock:
            command.places.add(folder)
            command.outputs.update(own)
            _tighten(command)
