"""A quick registration on a coarse grid, which shows whether the scans share one anatomy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unet3d.data.preparation.cache import CachedCase
from unet3d.evaluation.scans import evenly
from unet3d.kinds.atlas.cases import CaseReader
from unet3d.kinds.atlas.registration import Round, Targets, at_rest, averaged, descend, registered
from unet3d.kinds.atlas.warps import Domain, look_up, smoothed
from unet3d.runtime.console import no_progress, progress_bar

_VOXELS = 12_000
_MOST_IN_TEMPLATE = 24
_ROUNDS = (Round(2, None, 24, 0.5), Round(2, 4, 12, 0.3), Round(1, 3, 8, 0.2))
_SHARED = 0.6  # The median likeness. See docs/results.md for that of several cohorts.
_POOR_SHARE = 0.6  # Of that median.


@dataclass(frozen=True)
class TrialFit:
    template: Tensor  # (1, 1, depth, height, width), on the grid of `domain`.
    domain: Domain
    likeness: dict[str, float]  # By case: how its edges correlate with the warped template's.

    @property
    def median(self) -> float:
        return float(np.median(list(self.likeness.values())))

    @property
    def shares_anatomy(self) -> bool:
        return self.median >= _SHARED

    @property
    def verdict(self) -> str:
        return (
            f"The scans share {'one' if self.shares_anatomy else 'no'} anatomy: their likeness to "
            f"a trial template is {self.median:.2f}, and an atlas needs {_SHARED}."
        )

    @property
    def poor_fits(self) -> list[str]:
        return [name for name, own in self.likeness.items() if own < _POOR_SHARE * self.median]


def _likeness(targets: Targets, warped: Tensor) -> Tensor:
    """Only edges count, since any two bodies are alike in being denser than air."""
    own, guessed = ((x - smoothed(x, 2)) * targets.weights for x in (targets.values, warped))
    return torch.cosine_similarity(own.flatten(1), guessed.flatten(1))


def _joined(parts: Sequence[Targets]) -> Targets:
    return Targets(torch.cat([p.values for p in parts]), torch.cat([p.weights for p in parts]))


@torch.no_grad()
def trial_fit(cases: Sequence[CachedCase], whole: Domain, reader: CaseReader) -> TrialFit:
    depth, height, width = whole.coarsened(max(math.prod(whole.shape) / _VOXELS, 1) ** (1 / 3))
    thickness, tall, wide = np.multiply(whole.shape, whole.spacing) / (depth, height, width)
    domain = Domain((depth, height, width), (float(thickness), float(tall), float(wide)))
    scans = [reader.targets([case], with_labels=False).at(list(domain.shape)) for case in cases]
    chosen = list(evenly(len(cases), _MOST_IN_TEMPLATE))
    targets, template = _joined([scans[at] for at in chosen]), None
    warps = at_rest(len(chosen), domain, reader.device)
    for plan in _ROUNDS:
        warps, template = descend(plan, targets, warps, domain, template, no_progress, builds=True)
    assert template is not None

    likeness = {}
    with progress_bar("Trying a template", len(cases), "scan") as bar:
        for at, (case, scan) in enumerate(zip(cases, scans, strict=True)):
            if at in chosen:  # A template with the scan itself in it would flatter a small cohort.
                others = [row for row, each in enumerate(chosen) if each != at]
                rest, blank = (targets.part(others), warps.part(others)), torch.zeros_like(template)
                own, fair = warps.part([chosen.index(at)]), averaged(*rest, domain, blank, False)
            else:
                own, fair = registered(scan, domain, template, no_progress, _ROUNDS), template
            likeness[case.name] = float(_likeness(scan, look_up(fair, domain.points(own))))
            bar.update()
    at_home = domain.points(at_rest(1, domain, reader.device))
    return TrialFit(look_up(template, at_home), domain, likeness)
