"""How near a result is to the true scan, voxel by voxel."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from unet3d.evaluation.metrics.descriptors import tissue_classes
from unet3d.structs import Geometry, Window

_SSIM_SIDE = 7
_LEAST_SQUARED_ERROR = 1 / 12  # That of rounding to whole HU. It keeps a perfect result finite.


def _from_zero(values: np.ndarray, limits: Window) -> np.ndarray:
    return values.astype(float).clip(*limits) - limits[0]


def psnr(scan: np.ndarray, result: np.ndarray, limits: Window, where: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB, of values that are clipped to `limits`."""
    errors = _from_zero(result[where], limits) - _from_zero(scan[where], limits)
    squared_error = max(float(np.square(errors).mean()), _LEAST_SQUARED_ERROR)
    return float(10 * np.log10((limits[1] - limits[0]) ** 2 / squared_error))


def ssim(scan: np.ndarray, result: np.ndarray, limits: Window, where: np.ndarray) -> float:
    """Return the mean structural similarity in `where`. Outside it, both volumes count as equal.

    The window is a cube of 7 voxels, or less on a thin volume. The result equals MONAI's, whose
    filter is not separable and so takes minutes on a whole scan.
    """
    x, y = _from_zero(scan, limits) * where, _from_zero(result, limits) * where
    sides = [min(_SSIM_SIDE, size if size % 2 else size - 1) for size in scan.shape]
    inner = tuple(slice(n // 2, size - n // 2) for n, size in zip(sides, scan.shape, strict=True))

    def local_mean(values: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(values, sides)[inner]

    span = limits[1] - limits[0]
    c1, c2 = (0.01 * span) ** 2, (0.03 * span) ** 2
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
    local = (2 * product + c1) / (squares + c1) * (2 * covariance + c2) / (variances + c2)
    return float(local[where[inner]].mean() if where[inner].any() else local.mean())


def errors_by_tissue(
    scan: np.ndarray, result: np.ndarray, geometry: Geometry, where: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the signed errors of each tissue class that the scan has in `where`."""
    names, edges = tissue_classes(geometry.window, geometry.modality)
    tissues = np.digitize(scan, edges)
    for index, name in enumerate(names):
        inside = where & (tissues == index)
        if inside.any():
            yield name, result[inside].astype(float) - scan[inside]
