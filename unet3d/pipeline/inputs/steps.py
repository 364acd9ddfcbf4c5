"""The reversible steps between a user's image and the grid that a sample is made on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from unet3d.data.geometry.grid import centred_affine, from_ras, to_ras
from unet3d.data.geometry.resample import resample, resample_labels
from unet3d.data.modality import Units
from unet3d.data.preparation.preprocess import Preprocessing, place_scan
from unet3d.data.sample import Sample
from unet3d.origin import Origin
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Shape, Tensors, Volume

Grid = tuple[np.ndarray, Shape]  # An affine and a shape.


class NoRoomError(InputError):
    """A scan has no place for what is to be drawn in it. Sampling goes on with the others."""


class Step:
    """`apply` takes an image towards the model's grid, and `undo` takes a sample back."""

    def apply(self, volume: Volume) -> Volume:
        return volume

    def undo(self, sample: Sample) -> Sample:
        return sample

    def record(self, sample: Sample) -> dict[str, Any]:
        """Return what the sample's record should say. It is still on the model's grid."""
        return {}


def applied(steps: Sequence[Step], volume: Volume) -> Volume:
    for step in steps:
        volume = step.apply(volume)
    return volume


def with_first_channel(sample: Sample, voxels: np.ndarray) -> Sample:
    return replace(sample, voxels=np.concatenate([voxels, sample.voxels[1:]]))


def batch_of_one(image: Volume) -> torch.Tensor:
    return torch.from_numpy(image.voxels).float()[None]


@dataclass(frozen=True)
class Rescale(Step):
    """Between a file's own values and HU or RU."""

    units: Units

    def apply(self, volume: Volume) -> Volume:
        return self.units.applied(volume)

    def undo(self, sample: Sample) -> Sample:
        return with_first_channel(sample, self.units.undone(sample.voxels[:1]))


@dataclass(frozen=True)
class Reorient(Step):
    """Between the axes of a file with this affine, and RAS."""

    affine: np.ndarray

    def apply(self, volume: Volume) -> Volume:
        return to_ras(volume)

    def undo(self, sample: Sample) -> Sample:
        voxels = np.concatenate([from_ras(each, self.affine) for each in sample.voxels[:, None]])
        labels = None if sample.labels is None else from_ras(sample.labels, self.affine)
        return replace(sample, voxels=voxels, affine=self.affine, labels=labels)


@dataclass(frozen=True)
class Resample(Step):
    """Between a RAS scan's `grid`, and the model's grid at `affine` with values in [-1, 1]."""

    grid: Grid
    affine: np.ndarray
    settings: Preprocessing

    def apply(self, volume: Volume) -> Volume:
        return place_scan(volume, self.affine, self.settings)

    def undo(self, sample: Sample) -> Sample:
        channels, labels = [], sample.labels
        for channel, scale in zip(sample.voxels[:, None], self.settings.scales, strict=True):
            placed = resample(Volume(channel, self.affine), *self.grid, scale)
            channels.append(scale.denormalise(placed.voxels))
        if labels is not None:
            labels = resample_labels(Volume(labels, self.affine), *self.grid).voxels
        return replace(sample, voxels=np.concatenate(channels), affine=self.grid[0], labels=labels)


@dataclass(frozen=True)
class Relabel(Step):
    """Give a sample the user's labels. Any that the model drew hold only within `drawn`."""

    labels: np.ndarray
    drawn: np.ndarray | None = None

    def undo(self, sample: Sample) -> Sample:
        if self.drawn is None or sample.labels is None:
            return replace(sample, labels=self.labels)
        return replace(sample, labels=np.where(self.drawn, sample.labels, self.labels))


@dataclass(frozen=True)
class Paste(Step):
    """Keep the scan's own values outside the region."""

    scan: np.ndarray
    region: np.ndarray

    def undo(self, sample: Sample) -> Sample:
        # The wider of the two types holds the scan's own values unchanged.
        return with_first_channel(sample, np.where(self.region, sample.voxels[:1], self.scan))


@dataclass(frozen=True)
class Crop(Step):
    """Keep one box of the sample. Each voxel that stays keeps its place in the scanner."""

    spans: tuple[slice, ...]

    def undo(self, sample: Sample) -> Sample:
        affine, part = sample.affine.copy(), (slice(None), *self.spans)
        affine[:3, 3] += affine[:3, :3] @ [span.start for span in self.spans[::-1]]
        labels = None if sample.labels is None else sample.labels[part]
        return replace(sample, voxels=sample.voxels[part], affine=affine, labels=labels)


@dataclass(frozen=True)
class PlacedInputs:
    """The inputs of one sample, on the grid that it is made on."""

    affine: np.ndarray
    shape: Shape
    tensors: Tensors = field(default_factory=dict)  # Each is a batch of one.
    steps: Sequence[Step] = ()  # From the user's image to that grid.
    notices: Sequence[str] = ()
    images: Sequence[Origin] = ()  # The origins of the images among the inputs.
    masks: Sequence[Origin] = ()

    @classmethod
    def on_own_grid(cls, geometry: Geometry, tensors: Tensors | None = None) -> "PlacedInputs":
        return cls(centred_affine(geometry.shape, geometry.spacing), geometry.shape, tensors or {})

    def restore(self, sample: Sample) -> Sample:
        """Move a sample to the grid of the user's image."""
        sample = replace(sample, affine=self.affine)
        for step in reversed(self.steps):
            sample = step.undo(sample)
        return sample

    def record(self, sample: Sample) -> dict[str, Any]:
        return {key: value for step in self.steps for key, value in step.record(sample).items()}
