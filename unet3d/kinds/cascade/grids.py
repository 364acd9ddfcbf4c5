"""Plan a cascade: its final grid, and each stage's factors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from unet3d.checks.audit.fingerprint import column
from unet3d.config.schema import DataConfig
from unet3d.data.geometry.framing import kept_spacing
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.data import CLINICAL_VOXELS, CPU_VOXELS, propose_data
from unet3d.kinds.cascade.parts import combined

_FINAL_VOXELS_ON_A_CPU = 2**21  # Such as 32x256x256. A sample of that size takes about a minute.
# On a CPU, a stage learns every grid above this size faster than a base model does.
BASE_VOXELS_ON_A_CPU, BASE_VOXELS_ON_A_CARD = 2**12, 2**17
_SMALLEST_SIDE = 4
_MOST_ADDED = 0.07  # The share by which a side may grow, so that it can be halved once more.
_FLATTEST_BASE = 4  # A base model's pixels may be this many times as wide as its slices are thick.
_MOST_HALVINGS = 4
_THICK = 1.5  # An axis whose spacing is over this many times the finest one's is not split.


def _halvable(size: int, fewest_halvings: int = 1) -> int:
    """Round a side up to a multiple of the highest power of two that adds little to it."""
    if size < 2 * _SMALLEST_SIDE:
        return size
    for halvings in range(_MOST_HALVINGS, fewest_halvings, -1):
        if -size % 2**halvings <= _MOST_ADDED * size:
            return size + -size % 2**halvings
    return size + -size % 2**fewest_halvings


def propose_final_grid(
    data: DataConfig, profiles: Mapping[str, Profile], on_a_card: bool, base_voxels: int
) -> DataConfig:
    """Keep the scans' own spacing, unless that makes a volume too large to sample in good time."""
    proposed = propose_data(
        data, profiles, CLINICAL_VOXELS if on_a_card else _FINAL_VOXELS_ON_A_CPU
    )
    if math.prod(proposed.shape) <= max(CPU_VOXELS, base_voxels):  # It needs no stage.
        return proposed
    assert proposed.spacing is not None
    (depth, height, width), spacing = proposed.shape, proposed.spacing
    shape = [depth, _halvable(height), _halvable(width)]
    factors = combined(choose_factors(shape, spacing, base_voxels))
    thickness, *pixel = (side * factor for side, factor in zip(spacing, factors, strict=True))
    if max(pixel) <= _FLATTEST_BASE * thickness or depth < 4 * _SMALLEST_SIDE:
        return replace(proposed, shape=shape)
    # The depth cannot be halved often enough. Added slices would be air through the body, so the
    # slices get thinner instead, by more than the tolerance within which a scan keeps its own.
    length = np.percentile(column(profiles, "field_of_view")[:, 0], 25)
    own, slices = np.median(column(profiles, "spacing")[:, 0]), _halvable(depth, 2)
    while abs(slices * kept_spacing(own, length / slices, data.spacing_tolerance) - length) > 0.1:
        slices = _halvable(slices + 1, 2)
    thinner = round(float(length) / slices, 4)
    return replace(proposed, shape=[slices, *shape[1:]], spacing=[thinner, *spacing[1:]])


def choose_factors(
    shape: Sequence[int], spacing: Sequence[float], base_voxels: int
) -> list[list[int]]:
    """Halve the finest axes until a base model can learn the grid. The coarsest stage is first."""
    if math.prod(shape) <= CPU_VOXELS:
        return []
    sizes, sides, stages = list(shape), list(spacing), list[list[int]]()
    while math.prod(sizes) > base_voxels:
        even = [at for at in range(3) if sizes[at] % 2 == 0 and sizes[at] >= 2 * _SMALLEST_SIDE]
        if not even:
            break
        finest = min(sides[axis] for axis in even)
        factors = [2 if at in even and sides[at] <= _THICK * finest else 1 for at in range(3)]
        sizes = [size // factor for size, factor in zip(sizes, factors, strict=True)]
        sides = [side * factor for side, factor in zip(sides, factors, strict=True)]
        stages.insert(0, factors)
    return stages
