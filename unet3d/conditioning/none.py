"""No condition. Each other mode overrides the parts that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unet3d.structs import Batch, Condition, Shape, Space, Vocabulary

_FLAGS = {
    "mask": "a mask (--masks)",
    "class": "a class (--class)",
    "scan": "a scan (--scans)",
    "region": "a region (--regions)",
}


@dataclass(frozen=True)
class Conditioner:
    """In `planes` and `vector`, all zeros mean "not told", which is how a condition is dropped."""

    space: Space
    vocabulary: Vocabulary
    drop_probability: float = 0.0
    guidance: float = 1.0
    regions: str = "random"

    # The keys of the condition that sampling must be given.
    needs: ClassVar[tuple[str, ...]] = ()

    @property
    def plane_channels(self) -> int:
        return 0

    @property
    def generated_channels(self) -> int:
        return 0

    @property
    def vector_length(self) -> int:
        return 0

    @property
    def reads(self) -> tuple[str, ...]:
        """What training needs of each case: "mask", "class" or neither."""
        return self.needs

    def mismatch(self, given: set[str], strength: float) -> str | None:
        """Why a sample cannot be made from these parts of a condition, if it cannot."""
        if missing := [key for key in self.needs if key not in given]:
            return f"Give {' and '.join(_FLAGS[key] for key in missing)}"
        if unused := sorted(given & {"mask", "class"} - set(self.needs)):
            return f"The model cannot use {_FLAGS[unused[0]]}"
        if "scan" not in given and (strength < 1 or "region" in given):
            return f"A region or a strength needs {_FLAGS['scan']}"
        if "scan" in given and "region" not in given and strength == 1:
            return f"A scan needs {_FLAGS['region']} to inpaint, or a --strength below 1 to vary it"
        if "deformation" in given and ("mask" not in given or "scan" in given):
            return f"A deformation needs {_FLAGS['mask']} and no scan"
        if strength < 1 and self.generated_channels:
            return "The model cannot vary a scan, whose labels it does not know"
        return None

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Condition:
        """The condition under which a real volume is an example."""
        return batch.condition

    def planes(self, condition: Condition) -> list[Tensor]:
        """Further input channels."""
        return []

    def vector(self, condition: Condition) -> list[Tensor]:
        """Further labels of the whole volume."""
        return []

    def generated(self, condition: Condition) -> list[Tensor]:
        """Further channels that are noised and denoised with the volume."""
        return []

    def label_indices(self, generated: Tensor, condition: Condition, shape: Shape) -> Tensor | None:
        """A sample's label map, as places in the vocabulary."""
        return None
