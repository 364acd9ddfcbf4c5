"""What a sample is asked to follow, and whether a model can follow it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import nibabel as nib
import numpy as np
import torch

from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, REGION, SCAN, SOURCE, Volume

Range = tuple[float, float]
# A file, an image with its geometry, or a bare array on the model's own grid.
Image = str | os.PathLike[str] | nib.spatialimages.SpatialImage | Volume | np.ndarray | torch.Tensor
_LARGEST = 1e6
_FLAGS = {
    MASK: "a mask (--masks)",
    "class": "a class (--class)",
    SCAN: "a scan (--scans)",
    REGION: "a region (--regions)",
    SOURCE: "a source image (--sources)",
}


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"the input {name} (--input {name}=VALUE)")


def _as_range(name: str, value: Any) -> Range | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = np.broadcast_to(np.asarray(value, float), 2).tolist()
        if -_LARGEST < low <= high < _LARGEST:
            return low, high
    raise InputError(f"The {name} is {value!r}. Give a number, or two with the lower one first.")


@dataclass(frozen=True)
class Insertion:
    """The lesion to insert. Whatever is None is as in the training lesions."""

    volume: Range | None = None  # In ml.
    contrast: Range | None = None  # In HU or RU.
    within: str | None = None  # The name or the number of the label that is to hold it.
    name: str | None = None  # The lesion's label, if the user named it.
    labels: Mapping[str, int] | None = None  # Of the scan's label map, with the lesion's own.
    notices: Sequence[str] = ()  # Warnings about how those labels were found.

    @classmethod
    def of(cls, volume: Any, contrast: Any, within: str | int | None) -> "Insertion":
        """Check a user's values. Each of the first two is a number or a pair of them."""
        ml = _as_range("volume", volume)
        if ml and ml[0] <= 0:
            raise InputError(f"The volume is {volume!r}. Use more than 0 ml.")
        return cls(ml, _as_range("contrast", contrast), None if within is None else str(within))


@dataclass(frozen=True)
class Prompt:
    """`inputs` are by name. Every model knows "scan" and "region"; its condition names the rest."""

    inputs: Mapping[str, Any] = field(default_factory=dict)
    deformation: float = 0.0  # How far to deform the mask, in mm.
    extension: Mapping[str, float] = field(default_factory=dict)  # In mm, by the scan's side.
    insertion: Insertion | None = None

    def mismatch(self, needs: Sequence[str], strength: float, can_vary: bool) -> str | None:
        """Say why a model that `needs` these inputs cannot make this sample, or return None."""
        given = set(self.inputs)
        if self.extension:
            if SCAN not in given:
                return f"An extension needs {_flag(SCAN)}"
            given.add(REGION)  # The new part is the region.
        if missing := [name for name in needs if name not in given]:
            return f"Give {' and '.join(map(_flag, missing))}"
        if unused := sorted(given - {SCAN, REGION, *needs}):
            return f"The model cannot use {_flag(unused[0])}"
        if SOURCE in given and (given & {SCAN, REGION} or self.deformation):
            return f"{_flag(SOURCE).capitalize()} goes with no scan, region or deformation"
        if SCAN not in given and (strength < 1 or REGION in given):
            return f"A region or a strength needs {_flag(SCAN)}"
        if SCAN in given and REGION not in given and strength == 1:
            return (
                f"A scan needs {_flag(REGION)} to inpaint, a side to --extend, or a --strength "
                "below 1 to vary it"
            )
        if self.deformation and (MASK not in given or SCAN in given):
            return f"A deformation needs {_flag(MASK)} and no scan"
        if strength < 1 and not can_vary:
            return "The model cannot vary a scan, whose labels or further channels it does not know"
        return None
