"""Choose a modality, a grid, a window and a scale for a cohort."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from unet3d.checks.audit.fingerprint import column
from unet3d.config.data import volume_cache
from unet3d.config.load import with_modality
from unet3d.config.schema import STRETCHED_SCALE, DataConfig
from unet3d.config.types import Plugin
from unet3d.data.geometry.framing import kept_spacing
from unet3d.data.layouts import list_cohort
from unet3d.data.layouts.listing import Listing
from unet3d.data.modality import modality_named
from unet3d.data.preparation.profile import Profile
from unet3d.structs import Kind, Modality

# What is worth training, whatever fits: minutes on a CPU, and a whole clinical scan on a card.
CPU_VOXELS, CLINICAL_VOXELS = 16_384, 128 * 512 * 512
SPACING_TOLERANCE = 0.05  # Less than patients differ in size.
_SLACK = 0.01  # Of a voxel. Spacings are rounded, in files and in the config.
_SOFT_HU = 200


def propose_modality(data: DataConfig, reads: Mapping[str, Kind]) -> DataConfig:
    """As DICOM tags or dataset.json say. All of an nnU-Net dataset's channels are taken."""
    reads = {**reads, **dict.fromkeys((data.channels or [])[1:], Kind.IMAGE)}
    root, cache = Path(data.root or ""), volume_cache(data)
    listing = list_cohort(root, cache, reads=reads, channels=data.channels or ())
    if data.channels is None and len(listing.channels) > 1:
        data = replace(data, channels=listing.channels)
    named = [modality_named(name) for name in data.channels or ()]
    # A PET or a CT often lies beside a scan of another kind. An ADC map lies beside an MR.
    found = [*named[:1], listing.modality, *(each for each in named[1:] if each == Modality.MR)]
    return with_modality(data, next(filter(None, found), data.modality))


def listed(data: DataConfig) -> Listing:
    root, cache, modality = Path(data.root or ""), volume_cache(data), Modality(data.modality)
    return list_cohort(root, cache, modality=modality, channels=data.channels or ())


def propose_data(data: DataConfig, profiles: Mapping[str, Profile], budget: int) -> DataConfig:
    """Keep true spacing. Coarsen the finest axes first, until the volume fits the budget."""
    views, own = column(profiles, "field_of_view"), column(profiles, "spacing")

    def shape_at(spacing: np.ndarray) -> np.ndarray:
        voxels = views / kept_spacing(own, spacing, data.spacing_tolerance)
        # The lower quartile, because padding puts air where the patient goes on.
        unpadded = np.floor(np.percentile(voxels, 25, axis=0) + _SLACK)
        # But what all the scans have is never cut away.
        shared = np.ceil(np.maximum(voxels.min(axis=0), views.min(axis=0) / spacing) - _SLACK)
        return np.maximum(unpadded, shared).clip(1).astype(int)

    spacing = native = np.median(own, axis=0)
    finest = native.min()
    while np.prod(shape := shape_at(spacing)) > budget:
        finest *= 1.01
        spacing = np.maximum(native, finest)
    return replace(data, shape=shape.tolist(), spacing=spacing.round(4).tolist())


def propose_window(data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
    if not Modality(data.modality).is_absolute:
        return data  # Each scan is scaled to fit it.
    percentiles = column(profiles, "percentiles")
    low = math.floor(np.median(percentiles[:, 0]) / 100) * 100
    # Most scans keep their densest bone, whose lack would give a sample away.
    densest = np.percentile(percentiles[:, -1], 90)
    high = min(max(math.ceil(densest / 100) * 100, low + 100), max(2000, low + 100))
    return replace(data, window=[low, high])


def propose_scale(data: DataConfig, values: np.ndarray) -> DataConfig:
    """Stretch the scale where this cohort's soft tissue lies. `values` are some of its HU."""
    low, high = max(data.window[0], -_SOFT_HU), min(data.window[1], _SOFT_HU)
    if not len(soft := values[(low < values) & (values < high)]):
        return data
    fat, muscle = np.percentile(soft, (10, 90))
    fitted = {
        "centre": round((fat + muscle) / 2),
        "width": max(round(1.25 * (muscle - fat) / 2), 20),
    }
    margin = {key: value for key, value in data.intensity.options.items() if key == "air_margin"}
    return replace(data, intensity=Plugin(STRETCHED_SCALE, fitted | margin))
