"""What a sample is asked to follow, and whether a model can follow it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import nibabel as nib
import numpy as np
import torch

from unet3d.structs import MASK, REGION, SCAN, SOURCE, Volume

# A file, an image with its geometry, or a bare array on the model's own grid.
Image = str | os.PathLike[str] | nib.spatialimages.SpatialImage | Volume | np.ndarray | torch.Tensor
_FLAGS = {
    MASK: "a mask (--masks)",
    "class": "a class (--class)",
    SCAN: "a scan (--scans)",
    REGION: "a region (--regions)",
    SOURCE: "a source image (--sources)",
}


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"the input {name} (--input {name}=VALUE)")


@dataclass(frozen=True)
class Prompt:
    """`inputs` are by name. Every model knows "scan" and "region"; its condition names the rest."""

    inputs: Mapping[str, Any] = field(default_factory=dict)
    deformation: float = 0.0  # How far to deform the mask, in mm.
    extension: Mapping[str, float] = field(default_factory=dict)  # In mm, by the scan's side.
    options: Mapping[str, Any] = field(default_factory=dict)  # Those of the model's own kind.
    labels: Mapping[str, int] | None = None  # The values that the written labels are to have.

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
