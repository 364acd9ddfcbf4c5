"""Lay a cascade's final grid over the field of view of a coarse scan, which it is to enlarge."""

from collections.abc import Sequence

import numpy as np

from unet3d.data.geometry.framing import Box, spacing_for, target_affine
from unet3d.data.geometry.grid import spacing_of, subdivided
from unet3d.data.geometry.resample import resample, resample_labels
from unet3d.data.preparation.preprocess import as_declared, in_units
from unet3d.pipeline.inputs.given import GivenInputs
from unet3d.pipeline.inputs.steps import PlacedInputs, Relabel, batch_of_one
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import SOURCE

_TOLERANCE = 0.1  # An axis this near to a stage's spacing keeps its voxels as they are.
_USUAL = 1.25  # A spacing within this factor of a stage's needs no warning.


def _in_mm(spacing: Sequence[float]) -> str:
    return " x ".join(f"{side:.3g}" for side in spacing) + " mm"


def over_coarse_scan(given: GivenInputs, entries: Sequence[Sequence[int]]) -> PlacedInputs:
    """The source goes on the coarse grid of the stage whose spacing is nearest to its own.

    `entries` holds, for each stage, the factors from its coarse grid to the final one.
    """
    opened, settings, final = given.opened[SOURCE], given.settings, given.geometry.spacing
    subject, notices = opened.subject, []
    stored = opened.volume if opened.is_in_units else as_declared(opened.volume, settings)
    source = in_units(SOURCE, subject, stored, settings)
    own = spacing_of(source.affine)

    def misfit(factors: Sequence[int]) -> np.ndarray:
        return np.abs(np.log(np.divide(own, np.multiply(final, factors))))

    factors = min([*entries, (1, 1, 1)], key=lambda each: misfit(each).sum())
    if max(factors) == 1:
        taken = ", ".join(_in_mm(np.multiply(final, each).tolist()) for each in entries)
        raise InputError(
            f"{subject} has voxels of {_in_mm(own)}, which is about as fine as the model's "
            f"samples or finer. Give a coarser scan. Its stages take {taken}."
        )
    given.require_overlap(source)
    depth, height, width = np.multiply(final, factors).tolist()
    if misfit(factors).max() > np.log(_USUAL):
        notices.append(
            f"{subject} is resampled from {_in_mm(own)} to {_in_mm((depth, height, width))}, "
            "the nearest spacing that a stage of the model takes."
        )
    spacing, whole = spacing_for(source, (depth, height, width), _TOLERANCE), Box.whole(source)
    slices, rows, columns = np.maximum(np.rint(whole.extent(source) / spacing), 1).astype(int)
    shape = (int(slices * factors[0]), int(rows * factors[1]), int(columns * factors[2]))
    require_holdable(f"{subject}, at the model's spacing,", shape)
    coarse = target_affine(source, whole, (slices, rows, columns), spacing)
    placed = resample(source, coarse, (slices, rows, columns), settings.scale)
    affine, labels = subdivided(coarse, factors), given.kept_labels
    steps = [Relabel(resample_labels(labels, affine, shape).voxels)] if labels else []
    return PlacedInputs(affine, shape, {SOURCE: batch_of_one(placed)}, steps, notices)
