"""Score a few samples at each validation, so that training can keep its best checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unet3d.evaluation.metrics.descriptors import Descriptors, describe_with_texture, stack
from unet3d.evaluation.metrics.features import RandomFeatures
from unet3d.evaluation.metrics.fidelity import fidelity, quality, scores
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan, evenly
from unet3d.runtime.console import OnProgress, no_progress

_CLEARLY = 0.85  # A small cohort's threshold is noisy, and a false alarm here costs a checkpoint.
_MOST_REAL = 64
_CALIBRATING = 59  # The fewest that bound the share of false flags at 5%.


@dataclass
class Scorecard:
    """`zoom_range` is that of the data augmentation, or None if copies are not sought."""

    real: RealScans
    samples: int
    zoom_range: Sequence[float] | None
    _extractor: RandomFeatures = field(default_factory=RandomFeatures)
    _described: Descriptors = field(default_factory=dict)
    _check: MemorisationCheck | None = None

    def _describe(self, scans: Sequence[Scan], on_scan: OnProgress) -> Descriptors:
        rows = []
        for scan in scans:
            on_scan()
            row = describe_with_texture(scan.load(), self.real.geometry, self._extractor)
            rows.append(row | {"texture": row["texture"].mean(axis=0)})
        return stack(rows)

    def _copies(self, samples: Sequence[Scan], on_scan: OnProgress) -> float | None:
        if self.zoom_range is None:
            return None
        if self._check is None:
            self._check = MemorisationCheck(self.real, self.zoom_range, _CALIBRATING, on_scan)
        if self._check.threshold is None:
            return None
        flagged = 0
        for sample in samples:
            on_scan()
            flagged += self._check.match(sample).ratio < _CLEARLY * self._check.threshold
        return flagged / len(samples)

    def __call__(
        self, volumes: Sequence[np.ndarray], on_scan: OnProgress = no_progress
    ) -> dict[str, float]:
        if not self._described:
            scans = [*self.real.training, *self.real.held_out]
            chosen = [scans[at] for at in evenly(len(scans), _MOST_REAL)]
            self._described = self._describe(chosen, on_scan)
        samples = [Scan.held(str(at), volume) for at, volume in enumerate(volumes)]
        real, synthetic = self._described, self._describe(samples, on_scan)
        found = fidelity(real, synthetic, self.real.geometry.window)
        return {
            "quality": quality(found),
            **{f"fidelity/{name}": metric.estimate.value for name, metric in found.items()},
            **scores(real, synthetic, self._copies(samples, on_scan)),
        }
