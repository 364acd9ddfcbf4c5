"""Measure a lesion against its surroundings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from unet3d.data.geometry.components import edge_of, grown
from unet3d.data.modality import is_air, is_bone
from unet3d.structs import Modality

_RIM_MM = 2.5
_SHELL_RIMS = 3  # The surroundings begin beyond the rim, and end this many rims from the lesion.
_NEIGHBOURS = np.array([[[0, 1, 0], [1, 0, 1], [0, 1, 0]]]) / 4


def rim_for(spacing: Sequence[float]) -> list[int]:
    """Return how many voxels around a lesion are drawn with it, along each axis."""
    return [max(round(_RIM_MM / side), 1) for side in spacing]


def reach_of(rim: Sequence[int]) -> list[int]:
    """Return how far a lesion's surroundings reach from it, in voxels."""
    return [_SHELL_RIMS * each for each in rim]


def shell_of(lesion: np.ndarray, rim: Sequence[int]) -> np.ndarray:
    return grown(lesion, reach_of(rim)) & ~grown(lesion, rim)


def central_voxel(lesion: np.ndarray) -> np.ndarray:
    """Return the lesion's voxel nearest to its centroid, which itself may lie outside it."""
    voxels = np.argwhere(lesion)
    return voxels[np.square(voxels - voxels.mean(axis=0)).sum(axis=1).argmin()]


def _noise(values: np.ndarray, where: np.ndarray) -> float:
    """Return the median difference between a voxel and its four neighbours in the slice."""
    values = values.astype(np.float32)
    return float(np.median(np.abs(values - ndimage.convolve(values, _NEIGHBOURS))[where]))


@dataclass(frozen=True)
class Surroundings:
    level: float  # The median, in HU or RU.
    noise: float  # Of the soft tissue, where there is any.

    @classmethod
    def of(cls, values: np.ndarray, shell: np.ndarray, modality: Modality) -> "Surroundings":
        soft = shell & ~is_air(values, modality) & ~is_bone(values, modality)
        return cls(float(np.median(values[shell])), _noise(values, soft if soft.any() else shell))


@dataclass(frozen=True)
class Measures:
    ml: float
    level: float  # The median, in HU or RU.
    contrast: float  # That, less the median of the surroundings.
    noise_ratio: float  # Noise inside, over noise outside.
    sharpness: float  # The mean gradient across the edge, in HU or RU a mm.


def measure(
    values: np.ndarray,
    lesion: np.ndarray,
    spacing: Sequence[float],
    rim: Sequence[int],
    modality: Modality,
) -> Measures | None:
    """Return None for a lesion that fills `values`, and so has no surroundings."""
    if not (shell := shell_of(lesion, rim)).any():
        return None
    around, level = Surroundings.of(values, shell, modality), float(np.median(values[lesion]))
    # Smoothed by a voxel, so that noise does not pass for an edge.
    gradient = ndimage.gaussian_gradient_magnitude(values.astype(np.float32), 1, axes=(1, 2))
    return Measures(
        ml=int(lesion.sum()) * math.prod(spacing) / 1000,
        level=level,
        contrast=level - around.level,
        noise_ratio=_noise(values, lesion) / around.noise if around.noise else 1.0,
        sharpness=float(gradient[edge_of(lesion)].mean() / np.mean(spacing[1:])),
    )
