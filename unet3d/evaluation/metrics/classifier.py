"""A classifier two-sample test (Lopez-Paz and Oquab, 2017): can samples be told from scans?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.runtime.seeding import numpy_generator

FEWEST_PATIENTS = 8
_FOLDS = 4
_RIDGE = 0.1
_SHUFFLES = 40
_VERDICTS = ((0.9, "easily"), (0.7, "often"), (0.0, "a little better than by chance"))


@dataclass(frozen=True)
class TwoSampleTest:
    accuracy: Estimate  # On patches of patients and samples that the classifier never saw.

    @property
    def tells_apart(self) -> bool:
        return self.accuracy.low > 0.5

    def as_json(self) -> dict[str, Any]:
        return {"accuracy": vars(self.accuracy), "tells_apart": self.tells_apart}

    def __str__(self) -> str:
        value, low, high = vars(self.accuracy).values()
        right = f"it is right about {value:.0%} of small patches ({low:.0%} to {high:.0%})"
        if not self.tells_apart:
            return f"A classifier cannot tell the samples from real scans: {right}. Chance is 50%."
        how = next(words for least, words in _VERDICTS if value >= least)
        return f"A classifier tells the samples from real scans {how}: {right}. Chance is 50%."


class _Discriminant:
    """Fisher's linear discriminant, tested on each fold after it is fitted to the others."""

    def __init__(self, features: np.ndarray, folds: np.ndarray) -> None:
        flat = features.reshape(-1, features.shape[-1])
        self._features = (features - flat.mean(axis=0)) / (flat.std(axis=0) + 1e-6)
        self._means, self._folds, self._inverses = self._features.mean(axis=1), folds, []
        for fold in range(_FOLDS):
            rows = self._features[folds != fold].reshape(-1, flat.shape[1])
            covariance = np.cov(rows, rowvar=False) + _RIDGE * np.eye(flat.shape[1])
            self._inverses.append(np.linalg.inv(covariance))

    def right(self, is_real: np.ndarray) -> np.ndarray:
        """For each volume, the share of its patches that get the right answer."""
        right = np.empty(len(is_real))
        for fold, inverse in enumerate(self._inverses):
            held = self._folds == fold
            real, made = (self._means[~held & (is_real == side)].mean(0) for side in (True, False))
            margins = (self._features[held] - (real + made) / 2) @ (inverse @ (real - made))
            right[held] = ((margins > 0) == is_real[held, None]).mean(axis=1)
        return right


def two_sample_test(
    real: np.ndarray, synthetic: np.ndarray, patients: Sequence[str]
) -> TwoSampleTest | None:
    """Cross-validate a linear classifier on (volume, patch, feature), or return None if too few.

    One scan of each patient is used, so that no patient is both trained and tested on.
    """
    real = real[list({patient: at for at, patient in enumerate(patients)}.values())]
    if min(len(real), len(synthetic)) < FEWEST_PATIENTS:
        return None
    is_real = np.arange(len(real) + len(synthetic)) < len(real)
    folds = np.r_[np.arange(len(real)), np.arange(len(synthetic))] % _FOLDS
    discriminant = _Discriminant(np.concatenate([real, synthetic]), folds)

    def accuracy_and_variance(sides: np.ndarray) -> tuple[float, float]:
        right = discriminant.right(sides)
        parts = right[sides], right[~sides]
        variance = sum(part.var(ddof=1) / len(part) for part in parts) / 4
        return float(parts[0].mean() + parts[1].mean()) / 2, variance

    # The folds share their training data, so volumes alone would give too narrow an interval.
    # Shuffled answers show by how much.
    rng, shuffled = numpy_generator("two-sample test"), []
    for _ in range(_SHUFFLES):
        sides = is_real.copy()
        for fold in range(_FOLDS):
            sides[folds == fold] = rng.permutation(sides[folds == fold])
        shuffled.append(accuracy_and_variance(sides))
    accuracies, variances = np.transpose(shuffled)
    widening = max(np.mean((accuracies - 0.5) ** 2) / max(variances.mean(), 1e-12), 1)
    accuracy, variance = accuracy_and_variance(is_real)
    # A little over two deviations, since their size is itself an estimate.
    margin = 2.2 * float(np.sqrt(widening * variance))
    return TwoSampleTest(
        Estimate(accuracy, max(accuracy - margin, 0.0), min(accuracy + margin, 1.0))
    )
