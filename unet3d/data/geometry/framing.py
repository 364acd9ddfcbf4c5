"""Decide which part of the patient the model's grid covers."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from unet3d.data.geometry.grid import centred_affine, spacing_of
from unet3d.structs import Modality, Shape, Spacing, Volume

_BODY_GRID_MM = 4


@dataclass(frozen=True)
class Box:
    """Voxel edges in a RAS scan, as (depth, height, width); the scan's own are 0 and its shape."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def whole(cls, scan: Volume) -> "Box":
        return cls(np.zeros(3), np.array(scan.voxels.shape[1:], dtype=float))

    def extent(self, scan: Volume) -> np.ndarray:
        """Return the box's size in mm along the patient's axes, with a tilted box's corners."""
        sides, spacing = self.high - self.low, np.array(spacing_of(scan.affine))
        around = np.abs(scan.affine[2::-1, 2::-1]) @ sides
        is_upright = (np.abs(around - sides * spacing) < spacing / 2).all()
        return sides * spacing if is_upright else around

    def within(self, other: "Box") -> "Box":
        """Return the intersection of the two boxes, or this box if they do not meet."""
        box = Box(np.maximum(self.low, other.low), np.minimum(self.high, other.high))
        return box if (box.high > box.low).all() else self

    def grown(self, scan: Volume, margin_mm: float) -> "Box":
        """Never beyond the scan, where there would be only padding."""
        margin = margin_mm / np.array(spacing_of(scan.affine))
        whole = Box.whole(scan)
        return Box(np.maximum(self.low - margin, 0), np.minimum(self.high + margin, whole.high))


def box_around(inside: np.ndarray, affine: np.ndarray, scan: Volume) -> Box | None:
    """Where the true voxels of another grid lie in the scan. None if it holds none of them."""
    spans = [np.flatnonzero(inside.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    if not len(spans[0]):
        return None
    edges = [(span[0] - 0.5, span[-1] + 0.5) for span in spans[::-1]]
    corners = np.stack([*np.meshgrid(*edges), np.ones((2, 2, 2))]).reshape(4, -1)
    in_scan = (np.linalg.inv(scan.affine) @ affine @ corners)[2::-1].round(3) + 0.5
    box = Box(in_scan.min(axis=1), in_scan.max(axis=1)).grown(scan, 0)
    return box if (box.high > box.low).all() else None


def _large_parts(dense: np.ndarray) -> np.ndarray:
    """The patient without the table: what is dense, thick and large. Both legs count."""
    parts, count = ndimage.label(ndimage.binary_opening(dense, np.ones((1, 3, 3))))
    sizes = np.bincount(parts.ravel())[1:]
    return np.isin(parts, 1 + np.flatnonzero(sizes >= 0.1 * sizes.max())) if count else parts > 0


def body_box(scan: Volume, modality: Modality = Modality.CT) -> Box | None:
    strides = np.maximum(_BODY_GRID_MM // np.array(spacing_of(scan.affine)), 1).astype(int)
    dense = scan.voxels[0, :: strides[0], :: strides[1], :: strides[2]] > modality.body_above
    return box_around(_large_parts(dense), scan.affine @ np.diag([*strides[::-1], 1]), scan)


def body_mask(values: np.ndarray, modality: Modality) -> np.ndarray:
    """Mask the body in a (depth, height, width) array, with the air that each slice encloses."""
    return ndimage.binary_fill_holes(_large_parts(values > modality.body_above), axes=(1, 2))


def kept_spacing(own: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    """The wanted spacing, but a scan's own on each axis where the two nearly agree.

    Interpolation changes the texture of noise far more than a few percent of scale does.
    """
    return np.where(np.abs(own / wanted - 1) <= tolerance, own, wanted)


def spacing_for(scan: Volume, wanted: Spacing, tolerance: float) -> Spacing:
    own = np.array(spacing_of(scan.affine))
    depth, height, width = kept_spacing(own, np.array(wanted), tolerance).tolist()
    return depth, height, width


def target_affine(scan: Volume, box: Box, shape: Shape, spacing: Spacing | None) -> np.ndarray:
    """The RAS grid that covers the box (resize), or its middle at `spacing` (crop and pad)."""
    middle = (box.low + box.high - 1) / 2
    if spacing is None:
        depth, height, width = box.extent(scan) / shape
        spacing = (depth, height, width)
    else:
        # Where the spacing already fits, land on voxel centres: a part-voxel shift would blur.
        half = (np.array(shape) - 1) / 2
        fits = np.isclose(spacing_of(scan.affine), spacing, rtol=1e-3)
        middle = np.where(fits, np.floor(middle - half + 1e-3) + half, middle)
    return centred_affine(shape, spacing, (scan.affine @ [*middle[::-1], 1])[:3])
