"""Terminal output that never ends a run: a closed pipe or a dropped SSH link is ignored."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tqdm import tqdm

OnProgress = Callable[[], object]  # Called whenever a unit of long work is done.

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _ForgivingStderr:
    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STDERR: Any = _ForgivingStderr()


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    tqdm.write(printable(text), file=_STDERR)
    _STDERR.flush()


class _Bar(tqdm):
    def close(self) -> None:
        # Why the work ended early must stay the last line, and another process may have said it.
        self.leave = self.n == self.total
        super().close()


def progress_bar(label: str, total: int, unit: str, show: bool = True, start: int = 0) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every redraw.
    return _Bar(
        desc=label,
        total=total,
        initial=start,
        unit=unit,
        file=_STDERR,
        disable=not show or start >= total,
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
    )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def no_progress(*_details: object) -> None:
    """The default for a callback that reports progress."""
