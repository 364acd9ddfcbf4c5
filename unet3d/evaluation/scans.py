"""The scans under evaluation. Each is read when it is needed, so a cohort need not fit in RAM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F

from unet3d.data.cohort.cases import Cohort
from unet3d.data.geometry.grid import centred_affine
from unet3d.data.intensity import IntensityScale
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.sample import Sample
from unet3d.origin import Origin
from unet3d.structs import Geometry, Shape, Spacing, Volume


@dataclass(frozen=True)
class Scan:
    name: str
    load: Callable[[], np.ndarray]  # (depth, height, width) in HU or RU, within the window.
    group: str | None = None  # Shared by one patient's scans, and by duplicates.
    load_labels: Callable[[], Volume | None] = lambda: None  # Resized scans differ in spacing.
    origin: Origin = field(default_factory=Origin)
    case: CachedCase | None = None  # Only a real scan is in the cache.

    @property
    def patient(self) -> str:
        return self.group or self.name

    def on_grid(self, geometry: Geometry) -> "Scan":
        """Return the scan resized to this grid. Another run's scan may have another shape."""

        def load() -> np.ndarray:
            volume = torch.from_numpy(self.load().astype(np.float32))[None]
            return F.adaptive_avg_pool3d(volume, geometry.shape)[0].numpy()

        return replace(self, load=load)

    @classmethod
    def held(cls, name: str, volume: np.ndarray) -> "Scan":
        return cls(name, lambda: volume)

    @classmethod
    def of_sample(cls, name: str, sample: Sample) -> "Scan":
        labels = None if sample.labels is None else Volume(sample.labels, sample.affine)
        return cls(name, lambda: sample.voxels[0], None, lambda: labels, sample.origin)

    @classmethod
    def cached(cls, case: CachedCase, scale: IntensityScale, group: str | None = None) -> "Scan":
        def load_labels() -> Volume | None:
            mask = case.load_mask()
            return None if mask is None else Volume(mask, grid_of(case))

        def load() -> np.ndarray:
            return scale.denormalise(case.load())[0]

        return cls(case.name, load, group, load_labels, case=case)


@dataclass(frozen=True)
class RealScans:
    geometry: Geometry
    training: Sequence[Scan]
    held_out: Sequence[Scan] = ()
    labels: Mapping[str, int] = field(default_factory=dict)
    # For the screen for copies alone: training volumes that a model made from patients' scans, and
    # the scans of any model that this one builds on.
    further: Sequence[Scan] = ()
    is_complete: bool = True  # Whether these are all the patients that the model has learnt from.

    @classmethod
    def of(cls, cohort: Cohort, settings: Preprocessing) -> "RealScans":
        made_from_scans = [case for case in cohort.training if case.voxels_from == "derived"]
        training, held_out, derived = (
            [Scan.cached(case, settings.scale, cohort.patients.get(case.name)) for case in side]
            for side in (cohort.real_training, cohort.validation, made_from_scans)
        )
        return cls(cohort.geometry(settings), training, held_out, cohort.vocabulary.labels, derived)


def grid_of(case: CachedCase) -> np.ndarray:
    """Return the affine of the model's grid, at the spacing that it has in this case."""
    return centred_affine(cast("Shape", case.shape()), cast("Spacing", case.spacing))


def one_a_patient(scans: Sequence[Scan]) -> list[Scan]:
    return list({scan.patient: scan for scan in scans}.values())


def evenly(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `count`."""
    taken = min(count, most)
    return [(2 * each + 1) * count // (2 * taken) for each in range(taken)]


def reduced_shape(geometry: Geometry, most_voxels: int, least_side: int = 1) -> Shape:
    """Reduce the finest axis first, so that the voxels come near to cubes."""
    sizes, lengths = np.array(geometry.shape), np.multiply(geometry.shape, geometry.spacing)
    while sizes.prod() > most_voxels:
        sizes[np.where(sizes > least_side, lengths / sizes, np.inf).argmin()] -= 1
    depth, height, width = sizes.tolist()
    return depth, height, width


def shrunk(volume: np.ndarray, most: Sequence[int]) -> np.ndarray:
    """Average a volume down to at most this shape."""
    depth, height, width = map(min, volume.shape, most)
    return F.adaptive_avg_pool3d(torch.from_numpy(volume)[None], (depth, height, width))[0].numpy()
