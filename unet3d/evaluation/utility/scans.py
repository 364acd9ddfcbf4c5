"""A labelled scan as the segmenter takes it, and copy-paste of real lesions between such scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from unet3d.data.geometry.components import parts_in
from unet3d.data.modality import TISSUE_SHARE, is_air, is_bone
from unet3d.structs import Modality

_SCALES = (0.5, 1.1)  # Smaller copies find room more easily, as smaller new lesions do.
_DONORS, _PLACES = 8, 60
_MOST_AVOIDED = 0.02  # The share of a pasted lesion that may cover air, bone or a label.
_FEATHER = 0.5  # In voxels.


@dataclass(frozen=True)
class LabelledScan:
    patient: str
    values: np.ndarray  # (depth, height, width), in HU or RU.
    labels: np.ndarray  # Numbered from 1 without gaps, alike in every scan.
    unknown: np.ndarray | None = None  # The voxels that nobody has annotated, if there are any.

    def where_known(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.unknown is None else np.where(self.unknown, 0, labels)

    @cached_property
    def structures(self) -> list[np.ndarray]:
        """The voxels of each connected structure, as (voxel, axis)."""
        found = []
        for label in np.unique(self.labels[self.labels > 0]):
            for box, part in parts_in(self.labels == label, (0, 0, 0)):
                found.append((np.argwhere(part) + [span.start for span in box]).astype(np.int16))
        return found


class CopyPaste:
    """Paste a real lesion, turned and scaled, into another place (Ghiasi et al., 2021).

    As an inserted lesion does, it avoids air and bone unless real ones lie there, and goes where
    the surroundings are most like its own.
    """

    def __init__(self, scans: Sequence[LabelledScan], modality: Modality) -> None:
        self._modality = modality
        self._lesions = [
            (scan.values[box], lesion)
            for scan in scans
            for box, lesion in parts_in(scan.labels == 1, (2, 2, 2))
            if not lesion.all()
        ]
        self._avoided_tissues = []
        for is_tissue in (is_air, is_bone):
            shares = [is_tissue(values[~each], modality).mean() for values, each in self._lesions]
            if shares and np.mean(shares) < TISSUE_SHARE:
                self._avoided_tissues.append(is_tissue)

    def _varied(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a lesion's values, and its share of each voxel."""
        scale, turns = rng.uniform(*_SCALES), int(rng.integers(4))
        flipped = tuple(axis for axis in range(3) if rng.random() < 0.5)

        def vary(array: np.ndarray) -> np.ndarray:
            turned = np.flip(np.rot90(array, turns, (1, 2)), flipped)
            return ndimage.zoom(turned.astype(np.float32), scale, order=1)

        values, lesion = self._lesions[rng.integers(len(self._lesions))]
        return vary(values), ndimage.gaussian_filter(vary(lesion), _FEATHER)

    def __call__(self, scan: LabelledScan, rng: np.random.Generator) -> LabelledScan:
        """Return the scan with one more lesion, or unchanged if none finds room."""
        avoided = scan.labels > 0
        for is_tissue in self._avoided_tissues:
            avoided |= is_tissue(scan.values, self._modality)
        for _ in range(_DONORS if self._lesions else 0):
            pasted, shares = self._varied(rng)
            lesion, room = shares > 0.5, np.subtract(scan.values.shape, shares.shape)
            if (room < 0).any() or not lesion.any():
                continue
            corners = rng.integers(room + 1, size=(_PLACES, 3))
            boxes = [tuple(map(slice, corner, corner + shares.shape)) for corner in corners]
            if fitting := [box for box in boxes if avoided[box][lesion].mean() <= _MOST_AVOIDED]:
                mismatches = [(np.abs(scan.values[b] - pasted) * ~lesion).sum() for b in fitting]
                box = fitting[np.argmin(mismatches)]
                values, labels = scan.values.astype(np.float32), scan.labels.copy()
                values[box] += shares * (pasted - values[box])
                labels[box][lesion] = 1
                return replace(scan, values=values, labels=labels)
        return scan
