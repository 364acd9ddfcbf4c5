"""Diagnose a model from its measurements: a wrong window, undertraining or overfitting."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from unet3d.evaluation.metrics.denoising import LINEAR, RAW, TRAINING, VALIDATION
from unet3d.structs import Window

_MOST_CLIPPED_ABOVE = 0.25
_MOST_CLIPPED = 0.9
_LEAST_USED = 0.25
_OVERFIT_GAP = 1.3
_SURPRISE = 0.01
_BEHIND = 1.1
BY_CHANCE = 1  # So many fidelity metrics of real scans may be beyond their baseline.


@dataclass(frozen=True)
class Verdict:
    code: str
    text: str


def window_verdicts(histogram: np.ndarray, window: Window, unit: str = "HU") -> Iterator[Verdict]:
    """Yield a verdict if the real voxels' `histogram` shows the window too narrow or too wide."""
    below, above = histogram[0], histogram[-1]
    first, last = np.searchsorted(histogram.cumsum(), (0.001, 0.999))
    used, bounds = (last - first + 1) / len(histogram), f"{window[0]:g} to {window[1]:g} {unit}"
    if above > _MOST_CLIPPED_ABOVE or below + above > _MOST_CLIPPED:
        found = f"{below:.0%} of the real voxels lie below {bounds} and {above:.0%} above"
    elif used < _LEAST_USED:
        found = f"the real voxels use only {used:.0%} of {bounds}"
    else:
        return
    fix = "Train with another data.window; `unet3d audit` proposes one"
    yield Verdict("wrong-window", f"Wrong window: {found}. {fix}.")


def generalisation_gap(by_scan: Mapping[str, Sequence[Sequence[float]]]) -> float:
    """Return the largest ratio of held-out to training error that chance does not explain, or 1.

    Scans differ in how hard they are, so a few held-out ones can be far worse with any model.
    """
    gaps = [1.0]
    for training, held_out in zip(by_scan[TRAINING], by_scan.get(VALIDATION, ()), strict=False):
        if len(training) + len(held_out) > 2:
            seen, unseen = (np.log(np.maximum(each, 1e-6)) for each in (training, held_out))
            if stats.ttest_ind(unseen, seen, alternative="greater").pvalue < _SURPRISE:
                gaps.append(float(np.exp(unseen.mean() - seen.mean())))
    return max(gaps)


def training_verdicts(
    curves: Mapping[str, Sequence[float]],
    gap: float,
    beyond: int,
    lacks_tissue: bool = False,
    earlier_steps: Sequence[int] = (),
) -> Iterator[Verdict]:
    """Yield whether the model is undertrained or overfits, and whether its EMA lags.

    `gap` is the `generalisation_gap`, `beyond` counts the fidelity metrics that are worse than
    their baselines, and `earlier_steps` are those of the older checkpoints.
    """

    def over_training(name: str) -> np.ndarray:
        return np.divide(curves.get(name, curves[TRAINING]), np.maximum(curves[TRAINING], 1e-6))

    behind_filter = 1 / over_training(LINEAR).mean()
    if lacks_tissue:  # A model that had fitted its training scans would draw their tissues.
        yield Verdict(
            "undertrained",
            "Undertrained: it has not learnt every tissue of its training scans. Train for longer, "
            "or use a faster recipe (docs/training.md).",
        )
    elif gap > _OVERFIT_GAP:
        fewer = f"try --checkpoint {earlier_steps[-1]}" if earlier_steps else "for fewer steps"
        yield Verdict(
            "overfitting",
            f"Overfitting: the error on held-out scans is up to {gap:.1f} times that on training "
            f"scans. Train on more scans or with more augmentation, or {fewer}.",
        )
    elif behind_filter > 1:
        yield Verdict(
            "undertrained",
            f"Undertrained: its error is {behind_filter:.1f} times that of a linear filter. Train "
            "for longer, or use a faster recipe (docs/training.md).",
        )
    elif beyond > BY_CHANCE:
        yield Verdict(
            "undertrained",
            f"Undertrained: no overfitting shows, and {beyond} fidelity metrics are still "
            "beyond their baseline. Train for longer, or train a larger model.",
        )
    if (lag := 1 / over_training(RAW).mean()) > _BEHIND:
        yield Verdict(
            "average-lags",
            f"The EMA lags: its error is {lag:.1f} times that of the raw weights. Train for "
            "longer, or lower train.ema_decay.",
        )


def with_advice(found: list[Verdict], advice: Verdict | None) -> list[Verdict]:
    """Add the advice on training for longer. If it conflicts with a verdict, stopping wins."""
    if advice is None:
        return found
    if advice.code != "go-on":
        return [*(verdict for verdict in found if verdict.code != "undertrained"), advice]
    is_overdone = any(verdict.code in ("overfitting", "memorising") for verdict in found)
    return found if is_overdone else [*found, advice]
