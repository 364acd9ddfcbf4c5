"""Choose a grid, a window and a model for a cohort, and write them as an experiment."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np

from unet3d.audit.fingerprint import column
from unet3d.config.load import defaults
from unet3d.config.rules import flatten
from unet3d.config.schema import FORMAT_VERSION, DataConfig
from unet3d.data.profile import Profile

_CPU_VOXELS = 16_384
# The reference job, 26x256x256 on 24 GiB, scaled by what is left beside weights and optimiser.
_REFERENCE_VOXELS, _REFERENCE_GIB, _FIXED_GIB = 26 * 256 * 256, 24, 7
_GPU_WIDTHS = (32, 64, 64, 128, 256, 512, 512)
_CPU_WIDTHS = (16, 16, 32, 64)
_COARSEST_SIZE = 4


def voxel_budget(gpu_gib: float | None) -> int:
    if gpu_gib is None:
        return _CPU_VOXELS
    return int(_REFERENCE_VOXELS * max(gpu_gib - _FIXED_GIB, 1) / (_REFERENCE_GIB - _FIXED_GIB))


def propose_data(data: DataConfig, profiles: Mapping[str, Profile], budget: int) -> DataConfig:
    """Keep true spacing. Coarsen the finest axes first, until the volume fits the budget."""
    # The lower quartile, because padding puts air where the patient goes on.
    view = np.percentile(column(profiles, "field_of_view"), 25, axis=0)
    spacing = native = np.median(column(profiles, "spacing"), axis=0)
    finest = native.min()
    while np.prod(shape := np.maximum(view / spacing + 1e-3, 1).astype(int)) > budget:
        finest *= 1.01
        spacing = np.maximum(native, finest)
    percentiles = np.median(column(profiles, "percentiles"), axis=0)
    low = math.floor(percentiles[0] / 100) * 100
    high = min(max(math.ceil(percentiles[-1] / 100) * 100, low + 100), max(2000, low + 100))
    return replace(
        data, shape=shape.tolist(), spacing=spacing.round(4).tolist(), window=[low, high]
    )


def block_axes(shape: list[int], spacing: list[float], most_levels: int) -> list[str]:
    """One entry a level. A level is 2D while slices are at least twice as thick as pixels."""
    (depth, height, width), thickness, pixel = shape, spacing[0], min(spacing[1:])
    axes: list[str] = []
    while len(axes) < most_levels - 1 and max(depth, height, width) > _COARSEST_SIZE:
        planar = thickness >= 2 * pixel or depth <= 2
        axes.append("2D" if planar else "3D")
        height, width, pixel = math.ceil(height / 2), math.ceil(width / 2), 2 * pixel
        if not planar:
            depth, thickness = math.ceil(depth / 2), 2 * thickness
    return [*axes, "3D"]


def _yaml(value: object) -> str:
    """JSON is YAML. `${` would start an interpolation, and YAML needs a dot in 1e-05."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    if isinstance(value, str):
        return json.dumps(value.replace("${", "\\${"), ensure_ascii=False)
    return f"[{', '.join(map(_yaml, value))}]" if isinstance(value, list) else json.dumps(value)


def experiment_yaml(data: DataConfig, spacing: list[float], gpu_gib: float | None) -> str:
    """`spacing` is the grid's: `data.spacing`, or the median that resizing gives."""
    on_gpu = gpu_gib is not None
    widths = _GPU_WIDTHS if on_gpu else _CPU_WIDTHS
    axes = block_axes(data.shape, spacing, len(widths))
    attention = len(axes) - 2 if on_gpu else None
    down = [f"{'Attn' * (level == attention)}DownBlock{kind}" for level, kind in enumerate(axes)]
    # An up block undoes the resampling of the level below it; the last has none to undo.
    up = [
        f"{'Attn' * (level == attention)}UpBlock{axes[max(level - 1, 0)]}"
        for level in reversed(range(len(axes)))
    ]
    known, placed = defaults(), ("root", "shape", "spacing", "window", "phantoms")
    carried = "".join(
        f"  {key}: {_yaml(value)}\n"
        for key, value in asdict(data).items()
        if key not in placed and not isinstance(value, dict) and value != known[f"data.{key}"]
    )
    augment = "".join(
        f"    {key}: {_yaml(value)}\n" for key, value in flatten(asdict(data.augment)).items()
    )
    target = f"a {gpu_gib:.0f} GiB card" if on_gpu else "a CPU; pass --memory to size it for a card"
    return f"""\
# @package _global_
# Written by `unet3d audit`. Sized for {target}.
defaults:
  - {"prostate" if on_gpu else "demo"} # the optimiser and the length of the run
  - _self_
  - override /data: folder
  - override /diffusion: v

format_version: {FORMAT_VERSION}

data:
  root: {_yaml(data.root)}
  # Depth, height, width. With a spacing (mm), the middle of each scan is cropped or padded to the
  # shape. With `spacing: null`, each scan is resized whole.
  shape: {_yaml(data.shape)}
  spacing: {_yaml(data.spacing)}
  # HU outside it are clipped. A narrower window teaches soft tissue sooner.
  window: {_yaml(data.window)}
{carried}  # Set flip_probability to 0 where left and right differ, as in the chest and abdomen.
  augment:
{augment}
model:
  # A level is 2D while slices are at least twice as thick as pixels.
  block_out_channels: {_yaml(list(widths[: len(axes)]))}
  down_block_types: [{", ".join(down)}]
  up_block_types: [{", ".join(up)}]
"""
