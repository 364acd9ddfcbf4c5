"""A real lesion's shape, and new masks that are made from it."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

_SIDE = 24  # Every shape is kept as a cube of this many voxels, so that an export stays small.
_PADDING = 3
_TILT = 0.2  # In radians. Lesions often follow the body's long axis, so they turn mostly about it.
_STRETCH = 0.12  # The standard deviation of each axis's logarithm.
_WARP, _CONTROL_POINTS = 0.08, 4  # The warp's standard deviation, in radii.


@dataclass(frozen=True)
class Outline:
    sides: list[float]  # Of its bounding box, in mm.
    cube: str  # The mask within that box: bits, compressed, in Base64.

    @classmethod
    def of(cls, lesion: np.ndarray, spacing: Sequence[float]) -> "Outline":
        tight = lesion[ndimage.find_objects(lesion.astype(np.uint8))[0]].astype(np.float32)
        zoom = _SIDE / np.array(tight.shape)
        shares = ndimage.zoom(tight, zoom, order=1, mode="nearest", grid_mode=True)
        bits = np.packbits(shares >= shares.max() / 2).tobytes()
        sides = np.multiply(tight.shape, spacing).round(2).tolist()
        return cls(sides, base64.b64encode(zlib.compress(bits)).decode())

    @classmethod
    def blend(cls, outlines: Sequence["Outline"]) -> "Outline":
        """Return the mean shape of these and of a ball, so that even a single one is changed."""
        radii = np.linalg.norm(np.indices((_SIDE,) * 3) - (_SIDE - 1) / 2, axis=0)
        depths = [_SIDE / 2 - radii]  # Signed distances from the surface, in voxels.
        for cube in (np.pad(each._unpacked(), 1) for each in outlines):
            depth = ndimage.distance_transform_edt(cube) - ndimage.distance_transform_edt(1 - cube)
            depths.append(depth[1:-1, 1:-1, 1:-1])
        mean = np.mean(depths, axis=0)
        sides = np.exp(np.log([each.sides for each in outlines]).mean(axis=0))
        return cls.of(mean >= min(np.quantile(mean, 0.9), 0), sides / _SIDE)

    def _unpacked(self) -> np.ndarray:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.cube)), np.uint8)
        return np.unpackbits(bits).reshape(_SIDE, _SIDE, _SIDE).astype(np.float32)

    def varied(
        self, voxels: int, spacing: Sequence[float], room: Sequence[int], rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return the shape turned, stretched, warped and scaled to about this many voxels.

        The mask is connected, and fills its array's bounds. None means that it exceeds `room`.
        """
        cube = self._unpacked()
        # From the cube's own coordinates, which span -1 to 1, to the scan's voxels.
        half_sides = np.array(self.sides) / 2 * np.exp(rng.normal(0, _STRETCH, 3))
        half_sides[2] *= rng.choice((-1, 1))
        angles = (rng.uniform(0, 2 * np.pi), *rng.normal(0, _TILT, 2))
        turn = Rotation.from_euler("xyz", angles).as_matrix()
        matrix = turn * half_sides / np.reshape(spacing, (3, 1))
        matrix *= (voxels / (8 * cube.mean() * abs(np.linalg.det(matrix)))) ** (1 / 3)

        outline = (np.argwhere(cube) + 0.5) * 2 / _SIDE - 1
        reach = np.abs(outline @ matrix.T).max(axis=0)
        if (2 * reach > room).any():
            return None
        radii = np.ceil(reach * (1 + 3 * _WARP)).astype(int) + 1
        shape = 2 * radii + 1
        offsets = np.indices(shape, np.float32) - radii.reshape(3, 1, 1, 1)
        places = np.tensordot(np.linalg.inv(matrix), offsets, 1) + _smooth_warp(shape, rng)
        smooth = ndimage.gaussian_filter(np.pad(cube, _PADDING), 0.8)
        shares = ndimage.map_coordinates(smooth, (places + 1) * _SIDE / 2 - 0.5 + _PADDING, order=1)
        return _fullest_part(shares, voxels)


def _smooth_warp(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Interpolate random displacements between a few control points, one axis at a time."""
    warp = rng.normal(0, _WARP, (3, *[_CONTROL_POINTS] * 3))
    for size in shape:
        zoom = (size / _CONTROL_POINTS, 1)
        weights = ndimage.zoom(np.eye(_CONTROL_POINTS), zoom, order=3, mode="nearest")
        warp = np.tensordot(warp, weights, (1, 1))
    return warp


def _fullest_part(shares: np.ndarray, voxels: int) -> np.ndarray:
    """Keep the voxels that lie most within the shape, and of those the largest connected part."""
    mask = np.zeros(math.prod(shares.shape), bool)
    mask[np.argsort(-shares, axis=None, kind="stable")[:voxels]] = True
    parts, _ = ndimage.label(mask.reshape(shares.shape))
    largest = 1 + int(np.bincount(parts.ravel())[1:].argmax())
    return parts[ndimage.find_objects(parts)[largest - 1]] == largest
