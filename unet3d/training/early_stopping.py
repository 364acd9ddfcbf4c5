"""Why a sound run ends before its last step: it copies, it no longer gains, or its time is up."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

from unet3d.training.state import Progress

_PATIENCE = 4  # Validations without a gain,
_WAIT = 1.5  # in which the run must also have grown by this factor.


class Reason(StrEnum):
    COPIES = "it has begun to copy its scans"
    NO_GAIN = "it no longer gains"
    TIME = "its minutes are used up"


@dataclass
class Clock:
    """Counts a run's seconds over all its resumes. Without a `limit`, it stands still."""

    limit: float | None
    before: float  # Used by earlier processes.
    reserve: float = 0.0  # For the closing validation, which takes as long as the last one did.
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return self.before + (time.monotonic() - self.began if self.limit else 0)

    def spent(self, is_up: bool) -> float:
        """Return the seconds to store. A run that ended for time must not go on for its reserve."""
        return max(self.seconds, self.limit or 0) if is_up else self.seconds

    def is_up(self) -> bool:
        return self.limit is not None and self.seconds + self.reserve >= self.limit


@dataclass(frozen=True)
class Ending:
    """Decides when a run ends early, alike on every rank, since the loop branches on it."""

    stops_early: bool
    clock: Clock

    def by_validation(self, progress: Progress) -> Reason | None:
        if not self.stops_early:
            return None
        if progress.copies:
            return Reason.COPIES
        has_waited = progress.step >= _WAIT * progress.gain_step
        return Reason.NO_GAIN if progress.without_gain >= _PATIENCE and has_waited else None

    def on_resuming(self, progress: Progress) -> Reason | None:
        is_spent = self.clock.limit is not None and self.clock.before >= self.clock.limit
        return self.by_validation(progress) or (Reason.TIME if is_spent else None)
