"""The data config as the data layer's own settings."""

import os
from pathlib import Path

from unet3d.config.schema import DataConfig
from unet3d.data.intensity import IntensityScale, make_scale
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.structs import Modality

_VOLUMES = "volumes"


def intensity_scale(data: DataConfig) -> IntensityScale:
    low, high = data.window
    return make_scale(data.intensity.settings(), (float(low), float(high)), Modality(data.modality))


def preprocessing(data: DataConfig) -> Preprocessing:
    (depth, height, width), scale = data.shape, intensity_scale(data)
    return Preprocessing(
        shape=(depth, height, width),
        window=(float(data.window[0]), float(data.window[1])),
        intensity=scale,
        spacing=(data.spacing[0], data.spacing[1], data.spacing[2]) if data.spacing else None,
        spacing_tolerance=data.spacing_tolerance if data.spacing else 0.0,
        pooling=(data.pooling[0], data.pooling[1], data.pooling[2]),
        crop=data.crop,
        crop_margin=data.crop_margin,
        hu_slope=data.hu_slope,
        hu_intercept=data.hu_intercept,
        check_hu=data.check_hu,
        trust=data.trust,
        mask_alignment=data.mask_alignment,
        structures=tuple(data.labels or ()),
        label_names=data.label_names or {},
        channels=tuple(data.channels or ()),
        source_modality=data.source_modality,
    )


def cache_folder(data: DataConfig) -> Path:
    """A colleague's run may name a cache that is theirs alone. One's own then takes its place."""
    if data.cache_dir:
        volumes = Path(data.cache_dir).expanduser() / _VOLUMES
        if not os.path.lexists(volumes) or os.access(volumes, os.R_OK | os.W_OK):
            return volumes.parent
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unet3d"


def volume_cache(data: DataConfig) -> Cache:
    """The one place that the audit fills and training reads."""
    return Cache(cache_folder(data) / _VOLUMES)
