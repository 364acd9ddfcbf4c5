"""Summaries of a volume: its histogram, tissues, noise spectrum, thumbnail and texture."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.evaluation.scans import Scan, evenly, shrunk
from unet3d.runtime.console import progress_bar
from unet3d.runtime.seeding import numpy_generator, torch_generator
from unet3d.structs import Geometry, Modality, Window

Descriptors = dict[str, np.ndarray]

TISSUES = ("air and lung", "fat", "soft tissue", "bone and contrast")
HISTOGRAM_BINS = 400
TISSUE_EDGES = (-200, -30, 150)
_BRIGHTNESSES, _BRIGHTNESS_EDGES = ("dark", "dim", "medium", "bright"), (100, 400, 700)  # In RU.
_LAYOUT = (4, 12, 12)
_NOISE_SLICES = 32
_ROUNDING_POWER = 1 / 12  # Of whole HU. Keeps the logarithm of a flat region finite.
PATCHES = 48
PATCH = (8, 12, 12)
_CANDIDATES = 4 * PATCHES
_FILTERS = 24
_TISSUE_HU = 30  # Differences up to about this size count in full, and larger ones by their log.


def ct_like(volume: np.ndarray, window: Window, modality: Modality) -> tuple[np.ndarray, Window]:
    """Map 0 to 1,000 RU to where fat to bone lie in HU, for features that are tuned to CT."""
    if modality.is_absolute:
        return volume, window
    return 0.5 * volume - 250, (0.5 * window[0] - 250, 0.5 * window[1] - 250)


def region_size(shape: Sequence[int]) -> int:
    """Return the side of the squares in which noise is measured."""
    side = min(shape[1:])
    return min(side, 4 if side < 64 else 8 if side < 192 else 16)


def _noise_spectrum(volume: np.ndarray, window: Window, modality: Modality) -> np.ndarray:
    """Return the noise power in dB by radial frequency, from the flattest squares of tissue."""
    size = region_size(volume.shape)
    slices = volume[evenly(len(volume), _NOISE_SLICES)]
    squares = np.lib.stride_tricks.sliding_window_view(slices, (size, size), axis=(1, 2))
    stride = max(size // 2, 1)
    regions = squares[:, ::stride, ::stride].reshape(-1, size * size)
    means, window = ct_like(regions.mean(axis=1), window, modality)
    in_tissue = (means > max(TISSUE_EDGES[0], window[0] + 10)) & (means < TISSUE_EDGES[2])
    regions = regions[in_tissue] if in_tissue.any() else regions
    trends = np.linalg.qr(np.c_[np.ones(size * size), np.indices((size, size)).reshape(2, -1).T])[0]
    regions = regions - regions @ trends @ trends.T
    flattest = regions[np.argsort(regions.var(axis=1), kind="stable")[: -(-len(regions) // 4)]]
    power = (np.abs(np.fft.fft2(flattest.reshape(-1, size, size))) ** 2).mean(axis=0) / size**2
    cycles = np.fft.fftfreq(size, 1 / size)
    ring = np.hypot(*np.meshgrid(cycles, cycles)).round()
    rings = [power[ring == each].mean() for each in range(1, size // 2 + 1)]
    return 10 * np.log10(np.array(rings) + _ROUNDING_POWER)


def tissue_classes(window: Window, modality: Modality = Modality.CT) -> tuple[list[str], list[int]]:
    """Return the classes' names and edges. Those that the window cannot tell apart are joined."""
    is_ct = modality.is_absolute
    every, limits = (TISSUES, TISSUE_EDGES) if is_ct else (_BRIGHTNESSES, _BRIGHTNESS_EDGES)
    names, edges = [every[0]], []
    for edge, name in zip(limits, every[1:], strict=True):
        if window[0] < edge <= window[1]:
            names.append(name)
            edges.append(edge)
        else:
            names[-1] += f", or {name}"
    return names, edges


def _patches(hounsfield: np.ndarray) -> Tensor:
    """Cut patches from the same places in every volume, and keep those with the most tissue."""
    shape = np.minimum(PATCH, hounsfield.shape)
    room = np.subtract(hounsfield.shape, shape) + 1
    corners = numpy_generator("patches").integers(room, size=(_CANDIDATES, 3))
    views = np.lib.stride_tricks.sliding_window_view(hounsfield, tuple(shape))
    patches = views[tuple(corners.T)].astype(np.float32)
    is_body = (patches > TISSUE_EDGES[0]).mean(axis=(1, 2, 3)) > 0.5
    return torch.from_numpy(patches[np.argsort(~is_body, kind="stable")[:PATCHES]])[:, None]


@cache
def _filters() -> Tensor:
    """Return fixed random filters. Each adds up to zero, so a flat region gives no response."""
    filters = torch.randn(_FILTERS, 1, 3, 3, 3, generator=torch_generator("texture"))
    for axis in range(3):  # A quarter of them looks along each axis alone.
        line = [slice(1, 2) if other != axis else slice(None) for other in range(3)]
        alone = torch.zeros(3, 3, 3)
        alone[tuple(line)] = 1
        filters[axis::4] *= alone
    filters[:, 0, 1, 1, 1] -= filters.sum(dim=(1, 2, 3, 4))
    filters /= filters.flatten(1).norm(dim=1).view(-1, 1, 1, 1, 1)
    return filters


def texture_features(hounsfield: np.ndarray, window: Window) -> np.ndarray:
    return patch_features(_patches(hounsfield), window)


def patch_features(patches: Tensor, window: Window) -> np.ndarray:
    """Return how strongly the filters respond in each band of HU, as (patch, feature)."""
    padded = F.pad(patches, (1,) * 6, mode="replicate")
    responses = F.conv3d(padded, _filters()).flatten(2)
    strengths = (responses.abs() / _TISSUE_HU).log1p()
    # Soft bands, whose centres are closest where fat, water and muscle lie.
    levels = torch.asinh(patches.flatten(2) / _TISSUE_HU / 2)
    low, high = np.arcsinh(np.divide(window, 2 * _TISSUE_HU))
    centres = torch.linspace(low, high, 10).view(-1, 1)
    bands = (1 - (levels - centres).abs() / (centres[1] - centres[0])).clamp(min=0)
    shares = bands.mean(dim=2, keepdim=True)
    by_band = bands @ strengths.mT / levels.shape[2] / (shares + 0.01)
    return torch.cat([shares.sqrt(), by_band], dim=2).flatten(1).numpy()


def describe(values: np.ndarray, geometry: Geometry) -> Descriptors:
    """Return the descriptors of one volume, which is in HU or RU."""
    volume, window, modality = values.astype(np.float32), geometry.window, geometry.modality
    tissues = np.histogram(volume, (-np.inf, *tissue_classes(window, modality)[1], np.inf))[0]
    steps = np.abs(np.diff(volume, axis=0))
    return {
        "histogram": np.histogram(volume, HISTOGRAM_BINS, window)[0] / volume.size,
        "tissues": tissues / volume.size,
        "spectrum": _noise_spectrum(volume, window, modality),
        "continuity": np.array([steps.mean()] if steps.size else [], dtype=float),
        "layout": shrunk(volume, _LAYOUT).ravel(),
        "texture": texture_features(*ct_like(values, window, modality)),
    }


def stack(described: Iterable[Descriptors]) -> Descriptors:
    """Join the volumes' descriptors into arrays with one row for each volume."""
    rows = list(described)
    return {key: np.stack([row[key] for row in rows]).astype(float) for key in rows[0]}


def describe_all(
    scans: Sequence[Scan],
    geometry: Geometry,
    side: str,
    describe_one: Callable[[np.ndarray, Geometry], Descriptors] = describe,
) -> Descriptors:
    """Load and describe each scan in turn, under a progress bar that names the `side`."""
    rows = []
    with progress_bar(f"Measuring {side} scans", len(scans), "scan") as bar:
        for scan in scans:
            rows.append(describe_one(scan.load(), geometry))
            bar.update()
    return stack(rows)


def with_mean_texture(described: Descriptors) -> Descriptors:
    """Average each volume's texture features over its patches."""
    return described | {"texture": described["texture"].mean(axis=1)}
