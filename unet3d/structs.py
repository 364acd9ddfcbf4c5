"""Types that the layers share. Shapes and spacings are in (depth, height, width) order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch

Shape = tuple[int, int, int]
Spacing = tuple[float, float, float]
Window = tuple[float, float]
Condition = dict[str, "torch.Tensor"]
# The length of the condition "augmentation", which the first of a model's labels hold.
AUGMENTATION_LABELS = 3


@dataclass(frozen=True)
class Case:
    """One scan of a cohort. `name` is unique in it and survives a move of the folder."""

    name: str
    image: Path  # For a DICOM series, the folder that holds `slices`.
    slices: tuple[Path, ...] = ()
    mask: Path | None = None  # A label map, or a folder with one binary mask a structure.
    category: str | None = None
    patient: str | None = None
    split: str | None = None  # training, validation or test


@dataclass(frozen=True)
class Volume:
    """Voxels (channel, depth, height, width) and where they are in the patient.

    `affine` maps (width, height, depth) indices to RAS millimetres, as in NIfTI.
    """

    voxels: np.ndarray
    affine: np.ndarray


@dataclass(frozen=True)
class Geometry:
    """The grid that a model works on, in mm, and the HU window that maps to [-1, 1]."""

    shape: Shape
    spacing: Spacing
    window: Window


@dataclass(frozen=True)
class Batch:
    """Volumes in [-1, 1], each with its case and its position in the sample stream."""

    voxels: torch.Tensor
    names: tuple[str, ...]
    positions: tuple[int, ...]
    condition: Condition = field(default_factory=dict)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        condition = {key: move(value) for key, value in self.condition.items()}
        return Batch(move(self.voxels), self.names, self.positions, condition)

    def to(self, device: torch.device) -> Batch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Batch:
        """Called by DataLoader, so that the copy to the GPU need not wait."""
        return self._map(lambda tensor: tensor.pin_memory())


@dataclass(frozen=True)
class Finding:
    """A problem with a file or a machine: what was found, and what to do about it."""

    code: str
    subject: str
    found: str
    fix: str
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.subject}: {self.found}. {self.fix}. [{self.code}]"
