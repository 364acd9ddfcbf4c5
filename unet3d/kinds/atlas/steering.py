"""Change a drawn patient as little as possible, so that they meet what the user asks for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from unet3d.data.numbers import parse_number
from unet3d.kinds.atlas.atlas import Atlas, Patient
from unet3d.runtime.errors import InputError

_ITERATIONS = 30
# These weigh a miss against a change of the patient, in standard deviations.
_ASKED, _HELD, _MASK = 20_000.0, 1000.0, 1.0
_MOVED = 300.0  # Of the mean square distance, in voxels, by which the patient's voxels move.


def wanted_values(atlas: Atlas, inputs: Mapping[str, Any]) -> Tensor:
    """Return a value for each of the atlas's `ranges`, or NaN where none is asked for."""
    names, wanted = [name.casefold() for name in atlas.ranges], [torch.nan] * len(atlas.ranges)
    for name, text in inputs.items():
        if name.casefold() not in names:
            raise InputError(f"--input {name}: the model knows only {', '.join(atlas.ranges)}.")
        at = names.index(name.casefold())
        unit = " ml" if at < len(atlas.structures) else ""
        value = parse_number("--input", name, str(text).removesuffix("ml") if unit else text)
        exact = list(atlas.ranges.values())[at]
        low, high = (float(f"{each:.4g}") for each in exact)
        if not min(low, *exact) <= value <= max(high, *exact):
            raise InputError(
                f"--input {name} is {value:g}{unit}, which no training scan is near. Ask for "
                f"{low:g} to {high:g}{unit}."
            )
        wanted[at] = value
    return torch.tensor(wanted)


def _with_numbers(atlas: Atlas, patient: Patient, wanted: Tensor) -> Patient:
    """A number is linear in the scores, so this is an exact draw from the conditional Gaussian."""
    is_asked = ~wanted.isnan()
    rows = atlas.root[len(atlas.root) - len(wanted) :][is_asked]
    misses = (wanted - atlas.values(patient)[-1])[is_asked]
    change = torch.linalg.pinv(rows, rtol=1e-4) @ misses
    return patient._replace(scores=patient.scores + change)


def _nearest(patient: Patient, cost: Callable[[Patient], Tensor]) -> Patient:
    changes = [
        torch.zeros_like(each, requires_grad=True) for each in (patient.scores, patient.detail)
    ]
    optimizer = torch.optim.LBFGS(changes, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def changed() -> Patient:
        scores, detail = changes
        return patient._replace(scores=patient.scores + scores, detail=patient.detail + detail)

    def total() -> Tensor:
        optimizer.zero_grad()
        loss = cost(changed()) + sum(change.square().sum() for change in changes)
        loss.backward()
        return loss

    optimizer.step(total)
    return Patient(*(each.detach() for each in changed()))


def steered(atlas: Atlas, patient: Patient, wanted: Tensor) -> Patient:
    """Unless the whole body changes, the rest of it keeps its place and its volumes."""
    volumes, numbers = wanted.tensor_split([len(atlas.structures)])
    if not numbers.isnan().all():
        patient = _with_numbers(atlas, patient, numbers)
    if (is_free := volumes.isnan()).all():
        return patient
    before = atlas.points(patient)
    targets = torch.where(is_free, atlas.volumes(before), volumes).clamp(min=1e-3)
    half_sides = before.new_tensor(atlas.template.shape[:0:-1]) / 2
    weights = torch.where(is_free, _HELD * is_free[0], _ASKED)

    def cost(changed: Patient) -> Tensor:
        points = atlas.points(changed)
        misses = (atlas.volumes(points).clamp(min=1e-3) / targets).log()
        moved = ((points - before) * half_sides).square().sum(-1).mean()
        return (weights * misses.square()).sum() + _MOVED * is_free[0] * moved

    return _nearest(patient, cost)


def fitted_to_mask(atlas: Atlas, patient: Patient, mask: Tensor) -> Patient:
    """`mask` holds indices into the labels, as (1, depth, height, width). It may lack some."""
    indices = torch.arange(1, len(atlas.structures))
    masks = (mask == indices.view(-1, 1, 1, 1)).float()
    is_given = masks.flatten(1).any(dim=1)

    def cost(changed: Patient) -> Tensor:
        return _MASK * (atlas.shares(atlas.points(changed))[1:] - masks)[is_given].square().sum()

    return _nearest(patient, cost)
