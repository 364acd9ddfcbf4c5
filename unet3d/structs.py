"""Types that the layers share. Shapes and spacings are in (depth, height, width) order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from unet3d.origin import Origin

if TYPE_CHECKING:
    import numpy as np
    import torch

AIR_MARGIN = 0.1  # The usual gap between air and all other values, on a model's scale of -1 to 1.

Shape = tuple[int, int, int]
Spacing = tuple[float, float, float]
Window = tuple[float, float]
Tensors = dict[str, "torch.Tensor"]
MASK = "mask"  # The name of a case's label map, in every layout.
SCAN, REGION = "scan", "region"  # A scan to inpaint or vary, and the part of it that may change.
LABELLED = "labelled"  # Whether a case has a mask, where that is optional.
SOURCE = "source"  # The image that a scan is translated from.
VALID = "valid"  # Where the loss counts, from 0 to 1: as where both a scan and its source exist.
# (thick, thin): how far each thin slice lies from each thick one's middle, in thicknesses.
SLICE_OFFSETS = "slice offsets"
EXTENDED = "is extended"  # Among the inputs if the region continues the scan beyond its sides.
# No input of a user's own, and no channel, may have one of these names.
RESERVED_NAMES = {"image", "patient", "split", SCAN, REGION, "box", "augmentation"}
RESERVED_NAMES |= {LABELLED, VALID, SLICE_OFFSETS, EXTENDED}
# The network's vector begins with these, which say how an example was augmented.
AUGMENTATION = ("flipped", "zoomed", "zoom")
# With `data.augment.affine_probability`, these follow.
AFFINE = ("warped", "turn", *(f"{kind} {axis}" for kind in ("stretch", "shift") for axis in "xyz"))


class Kind(StrEnum):
    """What an input of a condition is. This decides how it is read and augmented."""

    IMAGE = "image"
    LABEL_MAP = "label map"
    CLASS = "class"
    NUMBER = "number"

    @property
    def is_spatial(self) -> bool:
        return self in (Kind.IMAGE, Kind.LABEL_MAP)


class Modality(StrEnum):
    """CT is in HU. The others have no fixed unit, so each scan is scaled to relative units (RU)."""

    CT = "ct"
    MR = "mr"
    PET = "pet"

    @property
    def is_absolute(self) -> bool:
        return self is Modality.CT

    @property
    def unit(self) -> str:
        return "HU" if self.is_absolute else "RU"

    @property
    def air(self) -> int:
        return -1000 if self.is_absolute else 0

    @property
    def body_above(self) -> int:
        return {"ct": -500, "mr": 60, "pet": 15}[self]

    @property
    def window(self) -> Window:
        return {"ct": (-1000.0, 1000.0), "mr": (0.0, 1200.0), "pet": (0.0, 2000.0)}[self]

    @property
    def dicom(self) -> str:
        return "PT" if self is Modality.PET else self.name


@dataclass(frozen=True)
class Structures:
    """A mask that is made of named structures: contours, or the segments of a segmentation."""

    files: tuple[Path, ...]
    names: tuple[str, ...]  # As the files spell them.
    values: tuple[int, ...] = ()  # Each name's label in the cohort.
    later_wins: bool = False  # Where two overlap: the higher label, or else the smaller structure.


@dataclass(frozen=True)
class Case:
    """One scan of a cohort. `name` is unique in it and survives a move of the folder."""

    name: str
    image: Path  # For a DICOM series, the folder that holds `slices`.
    slices: tuple[Path, ...] = ()
    images: Mapping[str, Path] = field(default_factory=dict, hash=False)  # Further ones, by name.
    metadata: Mapping[str, str | float] = field(default_factory=dict, hash=False)
    patient: str | None = None
    split: str | None = None  # training, validation or test
    frames: tuple[tuple[int, int], ...] = ()  # Which file and frame of `slices`, if not all.
    # Where a file holds several volumes, which one is the scan (`SCAN`) and each of `images`.
    components: Mapping[str, int] = field(default_factory=dict, hash=False)
    structures: Structures | None = None
    merged: tuple[tuple[int, int], ...] = ()  # Values of its label map, and what they become.
    origin: Origin = field(default_factory=Origin)  # Of its scan, from the header.

    @property
    def mask(self) -> Path | None:
        """A label map, or a folder with one binary mask a structure, or a file of `structures`."""
        return self.images.get(MASK)

    def with_mask(self, mask: Path | None) -> Case:
        return replace(self, images={**self.images, MASK: mask}) if mask else self


@dataclass(frozen=True)
class Volume:
    """Voxels (channel, depth, height, width) and where they are in the patient.

    `affine` maps (width, height, depth) indices to RAS millimetres, as in NIfTI.
    """

    voxels: np.ndarray
    affine: np.ndarray
    origin: Origin = field(default_factory=Origin, kw_only=True)

    @property
    def shape(self) -> Shape:
        depth, height, width = self.voxels.shape[1:]
        return depth, height, width


@dataclass(frozen=True)
class Vocabulary:
    """The labels, classes and other inputs that a model knows, in the order of its channels."""

    labels: dict[str, int] = field(default_factory=dict)  # By rising value, background first.
    ignored: list[int] = field(default_factory=list)  # Mask values that count as background.
    classes: list[str] = field(default_factory=list)
    reads: dict[str, Kind] = field(default_factory=dict)
    always: list[int] = field(default_factory=list)  # The values that every training mask holds.


@dataclass(frozen=True)
class Degradation:
    """How a restoration model's source differs from its scan. One field is set."""

    thickness: float | None = None  # How many of the scan's slices one of the source's spans.
    noise: float | None = None  # The standard deviation of added noise, in the scans' unit.


@dataclass(frozen=True)
class Channels:
    """A name for each channel, by which fine-tuning finds the weights to keep."""

    spatial: list[str] = field(default_factory=list)  # Given on the grid, beside the noisy volume.
    vector: list[str] = field(default_factory=list)  # Given once for the whole volume.
    generated: list[str] = field(default_factory=list)  # Noised, given and predicted.
    predicted: list[str] = field(default_factory=list)  # Only predicted, as a segmenter's are.

    @property
    def inputs(self) -> list[str]:
        return [*self.generated, *self.spatial]

    @property
    def outputs(self) -> list[str]:
        return [f"predicted {name}" for name in self.generated] + self.predicted


def encoded_shape(shape: Sequence[int], factors: Sequence[int]) -> Shape:
    depth, height, width = (-(-size // each) for size, each in zip(shape, factors, strict=True))
    return depth, height, width


@dataclass(frozen=True)
class Geometry:
    """The grid that a model works on, in mm, and the window that maps to [-1, 1]."""

    shape: Shape
    spacing: Spacing
    window: Window
    modality: Modality = Modality.CT


@dataclass(frozen=True)
class Batch:
    """Volumes in [-1, 1], each with its case and its position in the stream of examples."""

    voxels: torch.Tensor
    names: tuple[str, ...]
    positions: tuple[int, ...]
    images: Tensors = field(default_factory=dict)  # On the voxels' grid.
    metadata: Tensors = field(default_factory=dict)  # Of each whole volume.
    precomputed: torch.Tensor | None = None  # What the space has cached for these voxels.

    @property
    def inputs(self) -> Tensors:
        return self.images | self.metadata

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return replace(
            self,
            voxels=move(self.voxels),
            images={name: move(tensor) for name, tensor in self.images.items()},
            metadata={name: move(tensor) for name, tensor in self.metadata.items()},
            precomputed=None if self.precomputed is None else move(self.precomputed),
        )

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
