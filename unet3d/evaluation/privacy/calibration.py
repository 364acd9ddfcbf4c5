"""How near to a known patient an unseen one comes, and the thresholds that follow from it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, record_text
from unet3d.runtime.ownership import Ledger

FORMAT_VERSION = 1  # Raise it with any change to the search, so that runs calibrate again.
STORED = "screen.json"
_RATE, _CONFIDENCE = 0.05, 0.95
_SURE, _SURE_SHARE = 0.4, 0.6
_SAME_PATIENT = 0.15  # Two real scans this near are one patient's, whatever their names.
_MASK_MARGIN = 0.75
_FEWEST_FOR_QUARTILES = 8


@dataclass(frozen=True)
class Calibration:
    """`unseen` are the distance ratios of real scans, each matched against the other patients.

    `by_design` are those of samples that follow a held-out patient's mask, to that patient. Such
    likeness comes from the mask, since the model never saw the scan. `margin` lowers the threshold
    for a kind of model whose new patients come nearer to the known ones than real patients do.
    """

    unseen: Sequence[float]
    by_design: Sequence[float] = ()
    margin: float = 1.0

    @classmethod
    def of(cls, ratios: Sequence[float], margin: float = 1.0) -> "Calibration":
        return cls(sorted(ratio for ratio in ratios if ratio > _SAME_PATIENT), margin=margin)

    def _rate_at(self, rank: int) -> float:
        return float(stats.beta.ppf(_CONFIDENCE, rank, len(self.unseen) + 1 - rank))

    @property
    def _has_outlier(self) -> bool:
        """One pair of look-alikes, by Tukey's rule, would blind a small cohort's screen."""
        if len(self.unseen) < _FEWEST_FOR_QUARTILES:
            return False
        lower, upper = np.percentile(self.unseen, (25, 75))
        return self.unseen[0] < lower - 1.5 * (upper - lower)

    @property
    def rank(self) -> int:
        """Which of the unseen ratios, counted from the lowest, is the threshold."""
        rank = 2 if self._has_outlier else 1
        while rank < len(self.unseen) and self._rate_at(rank + 1) <= _RATE:
            rank += 1
        return rank

    @property
    def rate(self) -> float | None:
        """A bound, with 95% confidence, on the share of unseen patients that are flagged."""
        return self._rate_at(self.rank) if self.unseen else None

    @property
    def threshold(self) -> float:
        """A sample below it is flagged. Without unseen scans, only a sure copy is."""
        usual = self.margin * self.unseen[self.rank - 1] if self.unseen else self.sure
        return min([usual, *(_MASK_MARGIN * ratio for ratio in self.by_design)])

    @property
    def sure(self) -> float:
        """A sample below it is far nearer to a patient than chance ever brings one."""
        return min([_SURE, *(_SURE_SHARE * ratio for ratio in (*self.unseen, *self.by_design))])


def read_ratios(run: Path) -> dict[str, list[float]]:
    """Return what a run has stored, by the digest of the scans and the grid that it is for."""
    with suppress(InputError, TypeError, ValueError, AttributeError):  # It is then made again.
        stored = read_record(run / STORED, FORMAT_VERSION, ["ratios"], sealed_since=1)["ratios"]
        return {key: list(map(float, ratios)) for key, ratios in stored.items()}
    return {}


def store_ratios(run: Path, ratios: Mapping[str, Sequence[float]]) -> None:
    text = record_text(FORMAT_VERSION, {"ratios": dict(ratios)}, sealed=True)
    with suppress(InputError, OSError):  # A run that is not ours to write to only costs time.
        Ledger(run, "train").write_text(run / STORED, text)
