"""Multi-scale structural similarity (Wang et al., 2003), for volumes of any shape.

MONAI's needs 176 voxels along every axis. Here an axis is halved only while it can still hold the
window, and the scales end when no axis can. Where every axis is long enough, the two agree.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from unet3d.structs import Window

WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # The finest scale comes first.
_SIDE, _SIGMA = 11, 1.5


def halvings(shape: Sequence[int]) -> list[list[int]]:
    """Return each axis's factor from one scale to the next."""
    found: list[list[int]] = []
    while len(found) < len(WEIGHTS) - 1 and max(shape) >= 2 * _SIDE:
        found.append([2 if size >= 2 * _SIDE else 1 for size in shape])
        shape = [size // factor for size, factor in zip(shape, found[-1], strict=True)]
    return found


def _terms(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maps of luminance, and of contrast and structure, for values in [0, 1]."""
    radii = [(min(size, _SIDE) - 1) // 2 for size in x.shape]
    inner = tuple(slice(r, size - r) for r, size in zip(radii, x.shape, strict=True))

    def local_mean(values: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(values, _SIGMA, radius=radii)[inner]

    c1, c2 = 0.01**2, 0.03**2
    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
    return (2 * product + c1) / (squares + c1), (2 * covariance + c2) / (variances + c2)


def ms_ssim(first: np.ndarray, second: np.ndarray, window: Window) -> float:
    x, y = (np.interp(each, window, (0, 1)) for each in (first, second))
    means = []
    for factors in halvings(x.shape):
        means.append(_terms(x, y)[1].mean())
        x, y = F.avg_pool3d(torch.from_numpy(np.stack([x, y])), factors).numpy()
    luminance, structure = _terms(x, y)
    means.append((luminance * structure).mean())
    weights = np.array(WEIGHTS[: len(means)])
    return float(np.prod(np.maximum(means, 0) ** (weights / weights.sum())))
