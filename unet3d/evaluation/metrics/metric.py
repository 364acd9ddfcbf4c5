"""A figure in a report: its value and interval, what to compare it with, and which way is best."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from unet3d.evaluation.metrics.statistics import Estimate, jackknife

Best = Literal["low", "high"] | float  # A number is a target, as 1 is for variety.


@dataclass(frozen=True)
class Metric:
    title: str
    estimate: Estimate
    best: Best = "low"
    baseline: Estimate | None = None  # The same figure for real scans against real scans.
    beyond_baseline: bool = False  # Whether it is worse than the baseline by more than chance.
    # For comparing runs: its value, and then its value without each group of patients and samples.
    replicates: np.ndarray = field(default_factory=lambda: np.empty(0), compare=False)

    @classmethod
    def of_replicates(cls, title: str, replicates: np.ndarray, best: Best = "low") -> "Metric":
        return cls(title, jackknife(replicates), best, replicates=replicates)

    def _shortfalls(self) -> np.ndarray:
        """Return the replicates on a scale on which lower is better."""
        if isinstance(self.best, str):
            return self.replicates if self.best == "low" else -self.replicates
        return np.abs(self.replicates - self.best)

    def difference_from(self, other: "Metric") -> Estimate:
        """Return the paired difference. Both sets of replicates must leave out the same groups."""
        return jackknife(self.replicates - other.replicates)

    def verdict_against(
        self, other: "Metric", confidence: float = 0.95
    ) -> Literal["better", "worse"] | None:
        """Say whether this metric is better or worse than the other, or None within chance."""
        loss = jackknife(self._shortfalls() - other._shortfalls(), confidence)
        if loss.low <= 0 <= loss.high or loss.low == loss.high:
            return None
        return "better" if loss.value < 0 else "worse"
