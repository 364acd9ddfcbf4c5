"""Flag a sample that is nearer to one training scan than unseen scans ever come."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from unet3d.evaluation.privacy.alignment import Sketch, refine, search
from unet3d.evaluation.scans import RealScans, Scan, evenly
from unet3d.runtime.console import OnProgress, no_progress, progress_bar

_RATE = 0.05
_CONFIDENCE = 0.95
_SHORTLIST, _FEW_POINTS = 128, 512
_CANDIDATES, _POINTS = 6, 4096
_MOST_CALIBRATING = 130
_LEAST_ZOOM = 1.15
_SURPRISE = 0.01


@dataclass(frozen=True)
class Match:
    """`ratio` is the distance to the nearest scan over that to the next few: low for a copy.

    A blurred sample correlates well with every scan, so the distance alone would flag it.
    """

    name: str
    nearest: str
    correlation: float
    ratio: float


class MemorisationCheck:
    """`zoom_range` is the training augmentation's. `on_scan` takes the progress bar's place."""

    def __init__(
        self,
        real: RealScans,
        zoom_range: Sequence[float] = (1.0, 1.0),
        most_calibrating: int = _MOST_CALIBRATING,
        on_scan: OnProgress | None = None,
    ) -> None:
        self._training, self._geometry = [*real.training, *real.derived], real.geometry
        self._real_count = len(real.training)
        self._zoom = max(_LEAST_ZOOM, 1 / zoom_range[0], zoom_range[1])
        sketches, beat = [], on_scan or no_progress
        for scan in self._training:
            beat()
            sketches.append(Sketch.of(scan.load(), self._geometry))
        self._fine = torch.stack([each.fine for each in sketches])
        self._coarse = torch.stack([each.coarse for each in sketches])
        # A training scan, matched against the other patients, is as unseen as a held-out one.
        unseen = [real.held_out[at] for at in evenly(len(real.held_out), most_calibrating)]
        if len({scan.group or scan.name for scan in real.training}) > _CANDIDATES:
            room = most_calibrating - len(unseen)
            unseen += [real.training[at] for at in evenly(len(real.training), room)]
        self.calibration: list[Match] = []
        with progress_bar("Calibrating the screen", len(unseen), "scan", not on_scan) as bar:
            for scan in unseen:
                beat()
                # Among real scans alone, or one would match what was derived from it.
                if match := self._match(scan, scan.group or scan.name, self._real_count):
                    self.calibration.append(match)
                bar.update()
        ranks = range(1, len(self.calibration) + 1)
        self._rank = max((rank for rank in ranks if self._rate_at(rank) <= _RATE), default=1)

    def _rate_at(self, rank: int) -> float:
        return float(stats.beta.ppf(_CONFIDENCE, rank, len(self.calibration) + 1 - rank))

    @property
    def threshold(self) -> float | None:
        ratios = sorted(match.ratio for match in self.calibration)
        return ratios[self._rank - 1] if ratios else None

    @property
    def rate(self) -> float | None:
        """A bound, with 95% confidence, on the share of unseen scans that are flagged."""
        return self._rate_at(self._rank) if self.calibration else None

    @property
    def expected_rate(self) -> float:
        """The share of unseen scans that are flagged, on average over cohorts of this size."""
        return self._rank / (len(self.calibration) + 1)

    def match(self, scan: Scan) -> Match:
        """Derived volumes could crowd a real one out, so the real ones are also searched alone."""
        found = (
            self._match(scan, None, n) for n in sorted({self._real_count, len(self._training)})
        )
        return min(filter(None, found), key=lambda match: match.ratio)

    def flags(self, match: Match) -> bool:
        return self.threshold is not None and match.ratio < self.threshold

    def most_by_chance(self, count: int) -> int:
        """Return how many of `count` unseen scans may be flagged, in all but 1% of evaluations.

        It allows for the threshold's own uncertainty, which is large for a small cohort.
        """
        if not self.calibration:
            return count
        others = len(self.calibration) + 1 - self._rank
        return int(stats.betabinom.ppf(1 - _SURPRISE, count, self._rank, others))

    def beyond_chance(self, flagged: int, count: int) -> bool:
        return flagged > self.most_by_chance(count)

    def _match(self, scan: Scan, own_group: str | None, count: int) -> Match | None:
        """Find the nearest of the first `count` training volumes, outside of `own_group`."""
        sketch = Sketch.of(scan.load(), self._geometry)
        rough, poses = search(sketch, self._coarse[:count], self._zoom)
        shortlist = rough.argsort(descending=True, stable=True)[:_SHORTLIST]
        indices = shortlist % count
        rough, poses = refine(sketch.coarse, self._coarse[indices], poses[shortlist], _FEW_POINTS)
        # One candidate a patient, or a duplicate of the nearest scan would hide a copy.
        by_group: dict[str, int] = {}
        for place in rough.argsort(descending=True, stable=True).tolist():
            candidate = self._training[int(indices[place])]
            by_group.setdefault(candidate.group or candidate.name, place)
        places = [place for group, place in by_group.items() if group != own_group][:_CANDIDATES]
        if not places:
            return None
        chosen = indices[places]
        correlations = refine(sketch.fine, self._fine[chosen], poses[places], _POINTS)[0].numpy()
        nearest, *others = np.sort(np.maximum(1 - correlations, 1e-6))
        name = self._training[int(chosen[correlations.argmax()])].name
        ratio = nearest / (np.mean(others) if others else 1)
        return Match(scan.name, name, float(1 - nearest), float(ratio))


@dataclass(frozen=True)
class Screening:
    """What a screen found in a set of samples."""

    screen: MemorisationCheck
    matches: list[Match]  # The one that is most like a copy comes first.

    @classmethod
    def of(cls, screen: MemorisationCheck, samples: Sequence[Scan]) -> "Screening":
        matches = []
        with progress_bar("Screening for copies", len(samples), "scan") as bar:
            for scan in samples:
                matches.append(screen.match(scan))
                bar.update()
        return cls(screen, sorted(matches, key=lambda match: match.ratio))

    @property
    def flagged(self) -> list[Match]:
        return list(filter(self.screen.flags, self.matches))

    @property
    def is_beyond_chance(self) -> bool:
        return self.screen.beyond_chance(len(self.flagged), len(self.matches))
