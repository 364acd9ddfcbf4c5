"""Fréchet distance, KID, precision, recall, density and coverage, on a network's features.

All of them depend on how many volumes are compared. So each draw halves the real scans at random,
and compares the first half with as many samples, and with the second half. A figure is the mean
over the draws. Halves vary about as much as that mean would with new patients and samples, so
their spread is its interval.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from unet3d.evaluation.metrics.descriptors import Descriptors
from unet3d.evaluation.metrics.metric import Best, Metric
from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.runtime.console import progress_bar
from unet3d.runtime.seeding import numpy_generator

DRAWS = 200
NEIGHBOURS = 3

Figure = Callable[[np.ndarray, np.ndarray], float]  # Of two sets, given as indices of volumes.


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Fréchet distance between Gaussians that are fitted to two sets of rows.

    With each covariance written as FᵀF, the trace of the square root of their product is the sum of
    the singular values of F₁F₂ᵀ. That is exact, and with fewer rows than features it is some 50
    times as quick as MONAI's matrix square root, which counts over hundreds of draws.
    """
    factors: list[np.ndarray] = []
    for rows in (first, second):
        factor = (rows - rows.mean(axis=0)) / np.sqrt(len(rows) - 1)
        if len(rows) > rows.shape[1]:  # A square factor of the same covariance is quicker.
            factor = np.asarray(np.linalg.qr(factor, mode="r"))
        factors.append(factor)
    between_means = np.square(first.mean(axis=0) - second.mean(axis=0)).sum()
    traces = sum(np.square(factor).sum() for factor in factors)
    return float(between_means + traces - 2 * np.linalg.norm(factors[0] @ factors[1].T, "nuc"))


def _frechet(features: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    width = features.shape[-1]
    return frechet_distance(features[first].reshape(-1, width), features[second].reshape(-1, width))


def cubic_kernel(views: Descriptors) -> np.ndarray:
    """Return (xᵀy / d + 1)³ for each pair of volumes, averaged over their slices and the views."""
    kernels = []
    for features in views.values():
        volumes, rows, width = features.shape
        flat = features.reshape(-1, width)
        cubes = (flat @ flat.T / width + 1) ** 3
        kernels.append(cubes.reshape(volumes, rows, volumes, rows).mean(axis=(1, 3)))
    return np.mean(kernels, axis=0)


def kernel_distance(kernel: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return KID (Bińkowski et al., 2018). No volume is paired with itself, so it is unbiased."""

    def within(volumes: np.ndarray) -> float:
        return kernel[np.ix_(volumes, volumes)][~np.eye(len(volumes), dtype=bool)].mean()

    return float(within(first) + within(second) - 2 * kernel[np.ix_(first, second)].mean())


def _is_inside(distances: np.ndarray, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return (centre, point): is the point nearer to the centre than its third neighbour is?"""
    radii = np.sort(distances[np.ix_(centres, centres)])[:, NEIGHBOURS]
    return distances[np.ix_(centres, points)] < radii[:, None]


def precision(distances: np.ndarray, real: np.ndarray, made: np.ndarray) -> float:
    """Return the share of samples that lie near a real scan (Kynkäänniemi et al., 2019)."""
    return float(_is_inside(distances, real, made).any(axis=0).mean())


def recall(distances: np.ndarray, real: np.ndarray, made: np.ndarray) -> float:
    """Return the share of real scans that lie near a sample."""
    return float(_is_inside(distances, made, real).any(axis=0).mean())


def density(distances: np.ndarray, real: np.ndarray, made: np.ndarray) -> float:
    """Return how many real scans a sample is near, over the usual number (Naeem et al., 2020)."""
    return float(_is_inside(distances, real, made).sum(axis=0).mean() / NEIGHBOURS)


def coverage(distances: np.ndarray, real: np.ndarray, made: np.ndarray) -> float:
    """Return the share of real scans that have a sample in their own neighbourhood."""
    return float(_is_inside(distances, real, made).any(axis=1).mean())


def _over_halves(title: str, figure: Figure, count: int, best: Best) -> Metric:
    """Average a figure and its baseline over random halves. Indices from `count` are samples."""
    rng, draws = numpy_generator("standard figures"), np.empty((DRAWS, 2))
    for draw in draws:
        first, second = rng.permutation(count).reshape(2, -1)
        samples = count + rng.permutation(count)[: count // 2]
        draw[:] = figure(first, samples), figure(first, second)
    estimate, baseline = (Estimate.around(each.mean(), each) for each in draws.T)
    is_beyond = estimate.value > baseline.high if best == "low" else estimate.value < baseline.low
    return Metric(title, estimate, best, baseline, is_beyond)


def feature_figures(real: Descriptors, synthetic: Descriptors, family: str) -> dict[str, Metric]:
    """Return every figure, from each view's (volume, row, feature) of the same even count."""
    views = {view: np.concatenate([real[view], synthetic[view]]) for view in real}
    figures: dict[str, tuple[str, Figure, Best]] = {}
    for view, features in views.items():
        figures[f"fd_{view}"] = f"FD-{family}, {view}", partial(_frechet, features), "low"
    figures["kid"] = f"KID-{family}", partial(kernel_distance, cubic_kernel(views)), "low"
    volumes = np.hstack([features.mean(axis=1) for features in views.values()])
    distances = cdist(volumes, volumes)
    for share in (precision, recall, density, coverage):
        figures[share.__name__] = share.__name__.title(), partial(share, distances), "high"

    metrics = {}
    with progress_bar("Computing the standard figures", len(figures), "figure") as bar:
        for key, (title, figure, best) in figures.items():
            metrics[key] = _over_halves(title, figure, len(volumes) // 2, best)
            bar.update()
    return metrics
