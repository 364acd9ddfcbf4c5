"""Register scans to a template, or build the template while doing so (Joshi et al., 2004)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.kinds.atlas.warps import Domain, Warps, look_up, resized, smoothed, splat
from unet3d.runtime.console import OnProgress

_STIFFNESS = 0.1
_LABEL_WEIGHT = 1.0
_ROBUST = 0.03  # Errors above this count by their size, and not by its square.
_MOMENTUM = 0.7
_REFRESH = 4  # The template is averaged anew after so many steps.
_VOXELS_AT_ONCE = 2**18


class Round(NamedTuple):
    """Lengths are in voxels. Without knots, a round fits the affine maps."""

    coarseness: float  # Of the images.
    knots: float | None  # How far apart they are.
    steps: int
    stride: float  # Of a step.


ROUNDS = (
    Round(4, None, 32, 0.3),
    Round(4, 8, 24, 0.4),
    Round(2, 4, 40, 0.24),
    Round(1, 2, 12, 0.2),
)


@dataclass(frozen=True)
class Targets:
    """The scans' values in channel 0, and any codes of their labels in the others."""

    values: Tensor  # (scan, channel, depth, height, width)
    weights: Tensor  # (scan, channel, depth, 1, 1): 0 for a missing mask, or a slice of padding.

    def part(self, scans: slice | list[int]) -> "Targets":
        return Targets(self.values[scans], self.weights[scans])

    def at(self, shape: list[int]) -> "Targets":
        is_whole = resized(self.weights, [shape[0], 1, 1]) > 0.99
        return Targets(resized(self.values, shape), is_whole.float())

    def chunks(self) -> Iterator[slice]:
        count = max(_VOXELS_AT_ONCE // self.values[0, 0].numel(), 1)
        return (slice(first, first + count) for first in range(0, len(self.values), count))


def at_rest(count: int, domain: Domain, device: torch.device) -> Warps:
    knots = domain.coarsened(max(each.knots or 0 for each in ROUNDS))
    return Warps(
        torch.zeros(count, 3, 4, device=device), torch.zeros(count, 3, *knots, device=device)
    )


def averaged(
    targets: Targets, warps: Warps, domain: Domain, template: Tensor, is_symmetric: bool
) -> Tensor:
    """Correct the template by the mean of what it misses. That is sharper than the scans' mean."""
    sums, weights = torch.zeros_like(template), torch.zeros_like(template)
    for scans in targets.chunks():
        own = targets.part(scans)
        points = domain.points(warps.part(scans), own.values.shape[2:])
        counted = own.weights.expand_as(own.values)
        missed = (own.values - look_up(template, points)) * counted
        both = splat(torch.cat([missed, counted], dim=1), points, template.shape[2:])
        own_sums, own_weights = both.sum(0).chunk(2)
        sums, weights = sums + own_sums, weights + own_weights
    if is_symmetric:  # Labels are left alone, since a flip would swap the sides' codes.
        for each in (sums, weights):
            each[:, 0] += each[:, 0].flip(-1)
        template = torch.cat([(template[:, :1] + template[:, :1].flip(-1)) / 2, template[:, 1:]], 1)
    return template + sums / (weights + 0.5)


def _slope(targets: Targets, warps: Warps, domain: Domain, template: Tensor, of: str) -> Tensor:
    """Return the gradient of each scan's cost, for its "affine" or for its "velocity"."""
    with torch.enable_grad():
        free = getattr(warps, of).clone().requires_grad_()
        points = domain.points(warps._replace(**{of: free}), targets.values.shape[2:])
        squares = (targets.values - look_up(template, points)).square()
        errors = torch.cat(
            [(squares[:, :1] + _ROBUST**2).sqrt(), _LABEL_WEIGHT * squares[:, 1:]], 1
        )
        cost = (errors * targets.weights).sum(1).flatten(1).mean(1)
        if of == "velocity":
            cost = cost + _STIFFNESS * domain.strain(free)
        slope = torch.autograd.grad(cost.sum(), free)[0]
    slope = smoothed(slope) if of == "velocity" else slope
    sizes = slope.flatten(1).square().mean(1).sqrt().clamp(min=1e-12)
    return slope / sizes.view(-1, *[1] * (slope.ndim - 1))


def _centred(warps: Warps, is_symmetric: bool) -> Warps:
    """Keep the template in the middle of the cohort."""
    pairs = zip(warps, warps.mirrored() if is_symmetric else warps, strict=True)
    return Warps(*(own - (own + other).mean(0) / 2 for own, other in pairs))


@torch.no_grad()
def descend(
    plan: Round,
    targets: Targets,
    warps: Warps,
    domain: Domain,
    template: Tensor | None,
    on_step: OnProgress,
    builds: bool = False,
    is_symmetric: bool = False,
) -> tuple[Warps, Tensor]:
    """Take one round of normalised gradient descent. If it `builds`, the template moves too."""
    targets = targets.at(domain.coarsened(plan.coarseness))
    shape = domain.template_shape(plan.coarseness)
    if template is None:
        template = _plain_mean(targets, shape)
    template, free = resized(template, shape), "velocity" if plan.knots else "affine"
    velocity = (
        resized(warps.velocity, domain.coarsened(plan.knots)) if plan.knots else warps.velocity
    )
    warps = Warps(warps.affine.clone(), velocity.clone())
    momentum = torch.zeros_like(getattr(warps, free))
    for step in range(plan.steps):
        stride = plan.stride * domain.voxel * min(2 * (1 - step / plan.steps), 1)
        for scans in targets.chunks():
            slope = _slope(targets.part(scans), warps.part(scans), domain, template, free)
            getattr(warps, free)[scans] -= stride * momentum[scans].lerp_(slope, 1 - _MOMENTUM)
            on_step()
        if builds and (step + 1) % _REFRESH == 0:
            warps = _centred(warps, is_symmetric)
            template = averaged(targets, warps, domain, template, is_symmetric)
    return warps, template


def _plain_mean(targets: Targets, shape: list[int]) -> Tensor:
    """Return the scans' mean, with its edges repeated into the template's margin."""
    weights = targets.weights.sum(0, keepdim=True)
    mean = (targets.values * targets.weights).sum(0, keepdim=True) / weights.clamp(min=1)
    mean[:, 0] = torch.where(weights[:, 0] > 0, mean[:, 0], targets.values[:, 0].mean(0))
    sides = zip(shape[::-1], mean.shape[:1:-1], strict=True)
    margins = [each for wide, own in sides for each in ((wide - own) // 2, (wide - own + 1) // 2)]
    return F.pad(mean, margins, mode="replicate")


def registered(
    targets: Targets,
    domain: Domain,
    template: Tensor,
    on_step: OnProgress,
    rounds: tuple[Round, ...] = ROUNDS,
) -> Warps:
    """Return the warps of further scans onto a finished template."""
    warps = at_rest(len(targets.values), domain, template.device)
    for plan in rounds:
        warps, _ = descend(plan, targets, warps, domain, template, on_step)
    return warps
