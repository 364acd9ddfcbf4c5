"""How well readers told samples from real scans, and how well they agree, with 95% intervals.

A sample counts as positive: sensitivity is the share of samples that were called synthetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from unet3d.evaluation.metrics.statistics import Estimate, bootstrap
from unet3d.evaluation.reading.answers import Responses
from unet3d.evaluation.reading.key import Key

LEVEL = 0.05
_Z = stats.norm.ppf(0.975)


def share(hits: Sequence[bool]) -> Estimate | None:
    """Return the share with its exact interval, or None if there is nothing to count."""
    if not hits:
        return None
    low, high = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="exact")
    return Estimate(sum(hits) / len(hits), float(low), float(high))


def auc(positive: Sequence[float], negative: Sequence[float]) -> Estimate | None:
    """Return the area under the ROC curve, with the score interval of Newcombe (2006).

    A bootstrap would give a reader without a mistake an interval of no width.
    """
    if not (positive and negative):
        return None
    pairs, half = len(positive) * len(negative), (len(positive) + len(negative)) / 2
    area = float(stats.mannwhitneyu(positive, negative).statistic / pairs)

    def excess(true: float) -> float:
        spread = 1 + (half - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return (true - area) ** 2 - _Z**2 * true * (1 - true) * spread / pairs

    low = optimize.brentq(excess, 0, area - 1e-9) if area > 0 else 0.0
    high = optimize.brentq(excess, area + 1e-9, 1) if area < 1 else 1.0
    return Estimate(area, low, high)


@dataclass(frozen=True)
class Performance:
    answered: int
    right: int
    figures: dict[str, Estimate | None]
    p_value: float  # Of the exact binomial test. Being nearly always wrong counts too.
    p_value_of_auc: float

    @property
    def is_beyond_chance(self) -> bool:
        return self.p_value < LEVEL


def performance_of(responses: Responses, key: Key) -> Performance:
    right: dict[str, list[bool]] = {"real": [], "synthetic": []}
    ratings: dict[str, list[float]] = {"real": [], "synthetic": []}
    for case in key.cases:
        if (response := responses.get(case.case)) and response.answer:
            right[case.truth].append(response.answer == case.truth)
            if response.confidence:  # From -5, certainly real, to 5, certainly synthetic.
                sign = 1 if response.answer == "synthetic" else -1
                ratings[case.truth].append(sign * response.confidence)
    hits = right["real"] + right["synthetic"]
    figures = {
        "accuracy": share(hits),
        "sensitivity": share(right["synthetic"]),
        "specificity": share(right["real"]),
        "auc": auc(ratings["synthetic"], ratings["real"]),
    }
    p_value = stats.binomtest(sum(hits), len(hits)).pvalue if hits else 1
    # Ties make this test err toward chance.
    of_auc = stats.mannwhitneyu(*ratings.values(), method="exact").pvalue if figures["auc"] else 1
    return Performance(len(hits), sum(hits), figures, float(p_value), float(of_auc))


def fleiss_kappa(called_synthetic: np.ndarray) -> float:
    """Return Fleiss' kappa of (case, reader) answers, or NaN if they are all the same."""
    readers, overall = called_synthetic.shape[1], called_synthetic.mean()
    if overall in (0, 1):
        return np.nan
    by_case = called_synthetic.mean(axis=1)
    disagreement = (by_case * (1 - by_case)).mean() * readers / (readers - 1)
    return float(1 - disagreement / (overall * (1 - overall)))


def agreement(
    readers: Sequence[Responses], key: Key
) -> tuple[int, Estimate | None, Estimate | None]:
    """Return how many cases all readers answered, the share with one answer from all, and kappa."""
    rows = []
    for case in key.cases:
        answers = [each[case.case].answer if case.case in each else None for each in readers]
        if all(answers):
            rows.append([answer == "synthetic" for answer in answers])
    unanimous, table = share([len(set(row)) == 1 for row in rows]), np.array(rows)
    if not rows or np.isnan(fleiss_kappa(table)):
        return len(rows), unanimous, None
    return len(rows), unanimous, bootstrap(lambda at: fleiss_kappa(table[at]), len(rows), "kappa")
