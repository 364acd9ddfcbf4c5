"""Find a shape and a place for a new lesion in a scan."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unet3d.data.geometry.components import Spans, grown
from unet3d.data.modality import is_air, is_bone
from unet3d.kinds.lesions import measures
from unet3d.kinds.lesions.library import LesionLibrary, RealLesion, tissue_shares
from unet3d.structs import Modality, Window

_SHAPES = 12  # That are tried before a scan is given up.
_CORNERS = 4000  # That are tried for each shape.
_COMPARED = 32  # Of the places that fit, the one most like the real lesion's is taken.
_PROBES = 256  # A place is first judged by this many of its voxels.
_STRAY_SHARE = 0.002  # Noise alone lifts a few voxels of soft tissue to the value of bone.
_LEAST_HOSTED = 0.5  # The rest of a lesion may bulge out of its organ, as a kidney's often does.
_LOOKS_AVOIDED = 0.25  # Of a host organ's voxels.
_MOST_UNLIKE = 0.5  # The share of a place's surroundings that may differ from any real lesion's.


@dataclass(frozen=True)
class NewLesion:
    box: Spans  # In the scan. It holds the lesion and its rim.
    mask: np.ndarray  # Within the box.
    donor: RealLesion  # It lent the shape.


@dataclass(frozen=True)
class Site:
    """A scan as a place for lesions. Each array has the scan's shape."""

    library: LesionLibrary
    values: np.ndarray  # In HU or RU.
    spacing: Sequence[float]
    window: Window
    modality: Modality
    avoided: np.ndarray  # Air and bone, unless real lesions lie in them.
    barred: np.ndarray  # Neither a lesion nor its rim may touch these.
    hosts: np.ndarray | None  # The labels that real lesions lie in, if the scan has any of them.
    confines: np.ndarray | None  # Where the user wants the lesion, if they said.

    @classmethod
    def of(
        cls,
        library: LesionLibrary,
        values: np.ndarray,
        spacing: Sequence[float],
        window: Window,
        modality: Modality,
        labels: np.ndarray,
        names: Mapping[str, int],
        within: int | None = None,
        region: np.ndarray | None = None,
    ) -> "Site":
        """`names` are those of `labels`. The lesion must lie `within` one, and in `region`."""
        avoided = np.zeros(values.shape, bool)
        if not library.lie_in_air:
            avoided |= is_air(values, modality)
        if not library.lie_in_bone:
            avoided |= is_bone(values, modality)
        host_values = _values_named(library.host_labels, names)
        hosts = np.isin(labels, host_values)
        for organ in filter(None, (*host_values, within)):
            # An enhanced kidney is as bright as bone, and a lung as dark as air.
            if (inside := labels == organ).any() and avoided[inside].mean() > _LOOKS_AVOIDED:
                avoided &= ~inside
        barred, confines = (labels > 0) & ~hosts, region
        if within is not None:
            barred &= labels != within
            confines = labels == within if region is None else region & (labels == within)
        if region is not None:
            barred |= ~region
        found = (avoided, barred, hosts if hosts.any() else None, confines)
        return cls(library, values, spacing, window, modality, *found)

    def new_lesion(self, ml: tuple[float, float], rng: np.random.Generator) -> NewLesion | None:
        """Return a lesion whose volume is within `ml`, or None if there is no room for one."""
        fewest, most = voxel_range(ml, self.spacing)
        most = min(most, self.values.size)
        if fewest > most:
            return None
        for attempt in range(_SHAPES):
            # The later half of the attempts lean to the small end, which fits more easily.
            share = rng.random() * min(2 - 2 * attempt / _SHAPES, 1)
            voxels = round(fewest * (most / fewest) ** share)
            donor = self.library.lesions[rng.integers(len(self.library.lesions))]
            mask = donor.outline.varied(voxels, self.spacing, self.values.shape, rng)
            if mask is None or mask.sum() < fewest:
                continue
            mask = np.pad(mask, [(each, each) for each in self.library.rim])
            if (box := self._place(mask, donor, rng)) is not None:
                return NewLesion(box, mask, donor)
        return None

    def _place(self, mask: np.ndarray, donor: RealLesion, rng: np.random.Generator) -> Spans | None:
        with_rim = grown(mask, self.library.rim)
        corners = self._corners(mask, rng)
        probes = _some_voxels(with_rim, rng)
        is_clear = ~(_at(self.avoided, corners, probes) | _at(self.barred, corners, probes))
        fitting = []
        for corner in corners[is_clear.all(axis=1)]:
            if self._fits(_box_at(corner, mask), mask, with_rim):
                fitting.append(corner)
            if len(fitting) == _COMPARED:
                break
        if not fitting:
            return None
        best = self._most_alike(np.array(fitting), mask, donor, rng)
        return None if best is None else _box_at(best, mask)

    def _corners(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw places for the mask's first voxel, such that all of it is in the scan."""
        room = np.subtract(self.values.shape, mask.shape)
        centres = self.hosts if self.confines is None else self.confines
        if (room < 0).any() or (centres is not None and not centres.any()):
            return np.empty((0, 3), int)
        if centres is None:
            return rng.integers(room + 1, size=(_CORNERS, 3))
        corners = _some_voxels(centres, rng, _CORNERS) - measures.central_voxel(mask)
        return corners[((corners >= 0) & (corners <= room)).all(axis=1)]

    def _fits(self, box: Spans, mask: np.ndarray, with_rim: np.ndarray) -> bool:
        if self.confines is not None and not self.confines[box][mask].all():
            return False
        is_hosted = self.hosts is None or self.hosts[box][mask].mean() >= _LEAST_HOSTED
        if self.confines is None and not is_hosted:
            return False
        is_barred = self.barred[box][with_rim].any()
        return not is_barred and self.avoided[box][with_rim].mean() <= _STRAY_SHARE

    def _most_alike(
        self, corners: np.ndarray, mask: np.ndarray, donor: RealLesion, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return the corner whose surroundings are most like the donor's, if like any lesion's."""
        reach = measures.reach_of(self.library.rim)
        shell = measures.shell_of(np.pad(mask, [(each, each) for each in reach]), self.library.rim)
        probes = _some_voxels(shell, rng) - reach
        shares = tissue_shares(_at(self.values, corners, probes).clip(*self.window), self.modality)
        distances = np.abs(shares - donor.tissues).sum(axis=1) / 2
        if self.hosts is not None:
            hosted = sum(donor.labels.get(name, 0) for name in self.library.host_labels)
            distances += np.abs(_at(self.hosts, corners, probes).mean(axis=1) - hosted)
        best = distances.argmin()
        real = np.array([lesion.tissues for lesion in self.library.lesions])
        is_unlike = np.abs(real - shares[best]).sum(axis=1).min() / 2 > _MOST_UNLIKE
        return None if is_unlike and self.confines is None else corners[best]


def voxel_range(ml: tuple[float, float], spacing: Sequence[float]) -> tuple[int, int]:
    """Return the counts of voxels within a range of volumes. If there is none, the nearest."""
    low, high = (1000 * each / math.prod(spacing) for each in ml)
    if math.ceil(low) <= high:
        return math.ceil(low), math.floor(high)
    return max(round(low), 1), max(round(low), 1)


def _values_named(wanted: Collection[str], names: Mapping[str, int]) -> list[int]:
    folded = {name.casefold() for name in wanted}
    return [value for name, value in names.items() if name.casefold() in folded]


def _some_voxels(mask: np.ndarray, rng: np.random.Generator, count: int = _PROBES) -> np.ndarray:
    chosen = rng.choice(np.flatnonzero(mask), count)
    return np.transpose(np.unravel_index(chosen, mask.shape))


def _at(volume: np.ndarray, corners: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the values at each offset from each corner, as (corner, offset). Edges repeat."""
    places = (corners[:, None] + offsets).clip(0, np.subtract(volume.shape, 1))
    return volume[places[..., 0], places[..., 1], places[..., 2]]


def _box_at(corner: np.ndarray, mask: np.ndarray) -> Spans:
    return tuple(slice(int(at), int(at) + n) for at, n in zip(corner, mask.shape, strict=True))
