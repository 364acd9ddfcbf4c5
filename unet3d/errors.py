"""Failures that end a command with a message and an exit status, not a traceback."""

from collections.abc import Sequence
from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    CRASHED = 1
    BAD_INPUT = 2
    STALLED = 3
    DIVERGED = 4
    PREEMPTED = 5
    OUT_OF_RESOURCES = 6


class JobError(Exception):
    """An expected way to stop. The message names the cause and the fix."""

    status = ExitStatus.CRASHED


class InputError(JobError, ValueError):
    status = ExitStatus.BAD_INPUT


class StallError(JobError):
    status = ExitStatus.STALLED


class DivergenceError(JobError):
    status = ExitStatus.DIVERGED


class PreemptedError(JobError):
    status = ExitStatus.PREEMPTED


class ResourceError(JobError):
    status = ExitStatus.OUT_OF_RESOURCES


def error_for(status: int, message: str) -> JobError:
    """Rebuild an error that another process reported."""
    kinds = {int(kind.status): kind for kind in JobError.__subclasses__()}
    return kinds.get(status, JobError)(message)


def bullet_list(lines: Sequence[str], limit: int = 20) -> str:
    shown = [f"  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"  - and {len(lines) - limit} more")
    return "\n".join(shown)
