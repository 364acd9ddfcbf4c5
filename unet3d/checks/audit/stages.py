"""Plan a cascade: its final grid, each stage's factors, and each part's share of the time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from unet3d.checks.audit.proposal import CLINICAL_VOXELS, CPU_VOXELS, propose_data, sampled_values
from unet3d.config.schema import DataConfig
from unet3d.config.types import Plugin
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.profile import Profile

_FINAL_VOXELS_ON_A_CPU = 2**21  # Such as 32x256x256. A sample of that size takes about a minute.
# On a CPU, a stage learns every grid above this size faster than a base model does.
_BASE_VOXELS_ON_A_CPU, _BASE_VOXELS_ON_A_CARD = 2**12, 2**17
MOST_BASE_EPOCHS = 200  # A base of that size starts to copy its scans after about 300.
_SMALLEST_SIDE = 4
_MOST_LOST = 0.07  # The share of a side that may be cut off, so that it can be halved once more.
_MOST_HALVINGS = 4
_THICK = 1.5  # An axis whose spacing is this many times the finest one's is not split.
_AIR_HU, _FLAT_SHARE, _AIR_MARGIN = -900, 0.75, 0.1
_BASE_SHARE_ON_A_CPU, _BASE_SHARE_ON_A_CARD = 0.2, 0.4  # Of the time.


def _halvable(size: int) -> int:
    """Round a side down to a multiple of the highest power of two that costs little of it."""
    for halvings in range(_MOST_HALVINGS, 1, -1):
        if size % 2**halvings <= _MOST_LOST * size:
            return size - size % 2**halvings
    return size - size % 2 if size >= 2 * _SMALLEST_SIDE else size


def propose_final_grid(
    data: DataConfig, profiles: Mapping[str, Profile], on_a_card: bool
) -> DataConfig:
    """Keep the scans' own spacing, unless that makes a volume too large to sample in good time."""
    proposed = propose_data(
        data, profiles, CLINICAL_VOXELS if on_a_card else _FINAL_VOXELS_ON_A_CPU
    )
    if math.prod(proposed.shape) <= CPU_VOXELS:  # It needs no stage.
        return proposed
    return replace(proposed, shape=[_halvable(size) for size in proposed.shape])


def propose_air_margin(data: DataConfig, cases: Sequence[CachedCase]) -> DataConfig:
    """Keep air flat where most of it is at the window's floor, as in scans that were masked."""
    if data.intensity.class_name != "unet3d.StretchedScale":
        return data
    values = sampled_values(data, cases)
    air = values[values < _AIR_HU]
    if not len(air) or (air <= data.window[0]).mean() < _FLAT_SHARE:
        return data
    options = {"air_margin": _AIR_MARGIN} | data.intensity.options
    return replace(data, intensity=Plugin(data.intensity.class_name, options))


def choose_factors(
    shape: Sequence[int], spacing: Sequence[float], on_a_card: bool
) -> list[list[int]]:
    """Halve the finest axes until a base model can learn the grid. The coarsest stage is first."""
    if math.prod(shape) <= CPU_VOXELS:
        return []
    budget = _BASE_VOXELS_ON_A_CARD if on_a_card else _BASE_VOXELS_ON_A_CPU
    sizes, sides, stages = list(shape), list(spacing), list[list[int]]()
    while math.prod(sizes) > budget:
        even = [at for at in range(3) if sizes[at] % 2 == 0 and sizes[at] >= 2 * _SMALLEST_SIDE]
        if not even:
            break
        finest = min(sides[axis] for axis in even)
        factors = [2 if at in even and sides[at] < _THICK * finest else 1 for at in range(3)]
        sizes = [size // factor for size, factor in zip(sizes, factors, strict=True)]
        sides = [side * factor for side, factor in zip(sides, factors, strict=True)]
        stages.insert(0, factors)
    return stages


def base_time(seconds: float, on_a_card: bool) -> float:
    return seconds * (_BASE_SHARE_ON_A_CARD if on_a_card else _BASE_SHARE_ON_A_CPU)


def stage_times(seconds: float, stages: int) -> list[float]:
    """Share the stages' time. The last one draws the grain and the edges, so it counts twice."""
    share = seconds / (stages + 1)
    return [share] * (stages - 1) + [2 * share]
