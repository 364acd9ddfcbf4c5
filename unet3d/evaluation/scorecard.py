"""Score a few samples at each validation, so that training can keep its best checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from unet3d.evaluation.metrics.descriptors import Descriptors, describe, stack
from unet3d.evaluation.metrics.fidelity import FEWEST_SCANS
from unet3d.evaluation.metrics.score import scores
from unet3d.evaluation.privacy.memorisation import MemorisationCheck, Screening
from unet3d.evaluation.scans import RealScans, Scan, evenly
from unet3d.runtime.console import OnProgress

_MOST_REAL = 64
_COPYING_PENALTY = 100  # Puts a model that copies behind every one that does not, however poor.


@dataclass
class Scorecard:
    """Scores samples against real scans. The screen for copies keeps its calibration in `run`."""

    real: RealScans
    samples: int
    run: Path | None = None
    ranks: bool = True  # Without ranks, the best checkpoint is the latest that does not copy.
    screen_margin: float = 1.0
    _described: Descriptors = field(default_factory=dict)
    _screen: MemorisationCheck | None = None

    def _describe(self, scans: Sequence[Scan], on_scan: OnProgress) -> Descriptors:
        rows = []
        for scan in scans:
            on_scan()
            row = describe(scan.load(), self.real.geometry)
            rows.append(row | {"texture": row["texture"].mean(axis=0)})
        return stack(rows)

    def _realism(self, samples: Sequence[Scan], on_scan: OnProgress) -> dict[str, float]:
        """Return the distance, the variety and their score, or a score of 0 if nothing ranks."""
        scans = [*self.real.training, *self.real.held_out]
        if len(scans) < FEWEST_SCANS or not self.ranks:
            return {"score": 0.0}
        if not self._described:
            chosen = [scans[at] for at in evenly(len(scans), _MOST_REAL)]
            self._described = self._describe(chosen, on_scan)
        return scores(self._described, self._describe(samples, on_scan))

    def __call__(
        self, samples: Sequence[Scan], controls: Sequence[Scan], on_scan: OnProgress
    ) -> dict[str, float]:
        """Return the score, its parts and the share of copies among `samples`.

        `controls` are further samples, which follow held-out patients' masks.
        """
        if self._screen is None:
            self._screen = MemorisationCheck.of(
                self.real, None, self.run, on_scan, show=False, margin=self.screen_margin
            )
        screen, matches = replace(self._screen, draw_controls=lambda: controls), []
        for sample in samples:
            on_scan()
            matches.append(screen.match(sample))
        screening, found = Screening(screen, matches), self._realism([*samples, *controls], on_scan)
        copies, is_copying = len(screening.flagged) / len(samples), screening.model_copies
        # A flag that chance explains must not outweigh all that a checkpoint has learnt.
        by_chance = math.ceil((screen.expected_rate or 0) * len(samples))
        suspects = max(len(screening.flagged) - by_chance, len(screening.sure))
        score = found["score"] + suspects / len(samples) + _COPYING_PENALTY * is_copying
        return found | {"score": score, "copies": copies, "copying": float(is_copying)}
