"""Which of several runs is better, and why. One figure decides, so that chance has one try."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import comb

from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import rounded
from unet3d.runtime.wording import listed

COPIES = "copies"
_BY_CHANCE = 0.05

Runs = Mapping[str, Mapping[str, Metric]]  # Each run's figures, by its letter.


@dataclass(frozen=True)
class Ranking:
    better: str | None  # None if the data cannot tell.
    text: str
    reasons: list[str]
    all_copy: bool = False


def _named(metric: Metric) -> str:
    title = metric.title.partition(" (")[0]
    return title if title[:2].isupper() else title[0].lower() + title[1:]


def _other_figures(runs: Runs, best: str, deciding: str) -> Iterator[str]:
    for other in (name for name in runs if name != best):
        shared = [key for key in runs[best] if key in runs[other] and key != deciding]
        verdicts = {key: runs[best][key].verdict_against(runs[other][key]) for key in shared}
        for wanted in ("better", "worse"):
            if keys := [key for key in shared if verdicts[key] == wanted]:
                figures = listed([_named(runs[best][key]) for key in keys])
                yield f"{best} is {wanted} than {other} in {figures}."


def rank(runs: Runs, deciding: str) -> Ranking:
    """The `deciding` figure is one of which less is better. A run that copies is never better."""
    copying = [name for name, own in runs.items() if COPIES in own and own[COPIES].beyond_baseline]
    reasons = [f"{name} copies patients, which rules it out." for name in copying]
    if not (clean := [name for name in runs if name not in copying]):
        return Ranking(None, "No run can be used, since each copies patients.", [], True)
    if len(clean) == 1:
        return Ranking(clean[0], f"{clean[0]} is the only run that copies no patient.", reasons)
    if not all(deciding in runs[name] for name in clean):
        text = "There are too few patients or samples to judge the samples."
        return Ranking(None, text, [*reasons, *_other_figures(runs, clean[0], deciding)])
    figures = {name: runs[name][deciding] for name in clean}
    best, *others = sorted(figures, key=lambda name: figures[name].estimate.value)
    confidence = 1 - _BY_CHANCE / comb(len(clean), 2)  # Any pair might have come out on top.
    close = [n for n in others if not figures[best].verdict_against(figures[n], confidence)]
    values = {name: rounded(figures[name].estimate.value) for name in figures}
    text = (
        f"The {_named(figures[best])} of {best} is {values[best]}, against "
        f"{listed([f'{values[name]} for {name}' for name in others])}, and lower is better. "
    )
    if close:
        text += f"Chance explains the gap to {listed(close)}."
    else:
        text += "Chance does not explain that."
    return Ranking(None if close else best, text, [*reasons, *_other_figures(runs, best, deciding)])
