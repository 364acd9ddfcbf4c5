"""Types that the layers share. Shapes and spacings are in (depth, height, width) order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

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

    @property
    def shape(self) -> Shape:
        depth, height, width = self.voxels.shape[1:]
        return depth, height, width


@dataclass(frozen=True)
class Sample(Volume):
    """A generated scan in HU, with its label map on the same grid if the model knows one."""

    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Vocabulary:
    """The labels and classes that a model is trained with. Their order is that of its inputs."""

    labels: dict[str, int] = field(default_factory=dict)  # By rising value, background first.
    ignored: list[int] = field(
        default_factory=list
    )  # Values in the masks that count as background.
    classes: list[str] = field(default_factory=list)


class Space(Protocol):
    """What diffusion runs on. Planes are whatever else lies on the voxel grid, such as masks."""

    @property
    def channels(self) -> int: ...

    @property
    def factors(self) -> Sequence[int]:
        """How many voxels one encoded position spans, along each axis."""

    @property
    def channels_per_plane(self) -> int: ...

    def encode(self, voxels: torch.Tensor) -> torch.Tensor: ...

    def decode(self, encoded: torch.Tensor, shape: Shape) -> torch.Tensor: ...

    def fold(self, planes: torch.Tensor) -> torch.Tensor:
        """Bring planes onto the encoded grid."""

    def unfold(self, folded: torch.Tensor, shape: Shape) -> torch.Tensor: ...

    def clip(self, encoded: torch.Tensor) -> torch.Tensor:
        """Bring an estimate back among the values that stand for voxels in [-1, 1]."""


def encoded_shape(shape: Sequence[int], factors: Sequence[int]) -> Shape:
    depth, height, width = (-(-size // each) for size, each in zip(shape, factors, strict=True))
    return depth, height, width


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
