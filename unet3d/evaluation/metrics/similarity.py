"""PSNR, SSIM, MS-SSIM and the errors by tissue, between two volumes on one grid.

SSIM and MS-SSIM equal MONAI's. But its filter is not separable, so it takes minutes on a whole
scan, and its MS-SSIM needs 176 voxels along every axis.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from unet3d.evaluation.metrics.descriptors import tissue_classes
from unet3d.structs import Geometry, Window

SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # The finest scale comes first.
_UNIFORM_SIDE = 7
_GAUSSIAN_SIDE, _SIGMA = 11, 1.5
_LEAST_SQUARED_ERROR = 1 / 12  # That of rounding to whole HU. It keeps a perfect result finite.


def psnr(scan: np.ndarray, result: np.ndarray, limits: Window, where: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB, of values that are clipped to `limits`."""
    errors = result[where].astype(float).clip(*limits) - scan[where].astype(float).clip(*limits)
    squared_error = max(float(np.square(errors).mean()), _LEAST_SQUARED_ERROR)
    return float(10 * np.log10((limits[1] - limits[0]) ** 2 / squared_error))


def _ssim_terms(
    x: np.ndarray, y: np.ndarray, side: int, sigma: float | None = None
) -> tuple[np.ndarray, np.ndarray, tuple[slice, ...]]:
    """Return the maps of luminance and of contrast and structure, and the part that they cover.

    Values lie in [0, 1]. The window is Gaussian, or uniform without a `sigma`, and is shorter along
    an axis that cannot hold it.
    """
    radii = [(min(size, side) - 1) // 2 for size in x.shape]
    inner = tuple(slice(r, size - r) for r, size in zip(radii, x.shape, strict=True))

    def local_mean(values: np.ndarray) -> np.ndarray:
        if sigma is None:
            return ndimage.uniform_filter(values, [2 * r + 1 for r in radii])[inner]
        return ndimage.gaussian_filter(values, sigma, radius=radii)[inner]

    c1, c2 = 0.01**2, 0.03**2
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
    return (2 * product + c1) / (squares + c1), (2 * covariance + c2) / (variances + c2), inner


def ssim(scan: np.ndarray, result: np.ndarray, limits: Window, where: np.ndarray) -> float:
    """Return the mean SSIM in `where`, with a uniform window. Elsewhere the two count as equal."""
    x, y = (np.interp(each, limits, (0, 1)) * where for each in (scan, result))
    luminance, structure, inner = _ssim_terms(x, y, _UNIFORM_SIDE)
    local = luminance * structure
    return float(local[where[inner]].mean() if where[inner].any() else local.mean())


def halvings(shape: Sequence[int]) -> list[list[int]]:
    """Return each axis's factor from scale to scale. It is 2 while the window would still fit."""
    found: list[list[int]] = []
    while len(found) < len(SCALE_WEIGHTS) - 1 and max(shape) >= 2 * _GAUSSIAN_SIDE:
        found.append([2 if size >= 2 * _GAUSSIAN_SIDE else 1 for size in shape])
        shape = [size // factor for size, factor in zip(shape, found[-1], strict=True)]
    return found


def ms_ssim(first: np.ndarray, second: np.ndarray, limits: Window) -> float:
    """Return the multi-scale SSIM (Wang et al., 2003), over as many scales as the shape allows."""
    x, y = (np.interp(each, limits, (0, 1)) for each in (first, second))
    means = []
    for factors in halvings(x.shape):
        _, structure, _ = _ssim_terms(x, y, _GAUSSIAN_SIDE, _SIGMA)
        means.append(structure.mean())
        x, y = F.avg_pool3d(torch.from_numpy(np.stack([x, y])), factors).numpy()
    luminance, structure, _ = _ssim_terms(x, y, _GAUSSIAN_SIDE, _SIGMA)
    means.append((luminance * structure).mean())
    weights = np.array(SCALE_WEIGHTS[: len(means)])
    return float(np.prod(np.maximum(means, 0) ** (weights / weights.sum())))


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
