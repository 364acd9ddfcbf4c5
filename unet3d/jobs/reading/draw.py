"""Draw as many real scans as samples for a study, and no volume twice."""

import math
from collections.abc import Sequence

import numpy as np

from unet3d.data.findings import show_shape
from unet3d.evaluation.reading.common_grid import Framed
from unet3d.jobs.reading.sides import Candidate, Sides
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError
from unet3d.structs import Shape

MOST_VOXELS = 100_000_000  # A browser holds the whole page in memory.
_USUAL_COUNT = 40
_ROUNDING = 1  # In HU or RU: a volume of floats and its copy in integers differ by that.


def _require_enough(count: int, patients: int, samples: int) -> None:
    if count > (available := 2 * min(patients, samples)):
        raise InputError(
            f"--count {count} needs {count // 2} patients and as many different samples, and "
            f"there are {patients} and {samples}. Add some, or give --count {available}."
        )


def _require_room(count: int, shape: Shape) -> None:
    if count > (fitting := MOST_VOXELS // math.prod(shape) // 2 * 2):
        fix = f"Make several studies of --count {fitting}, from different folders"
        raise InputError(
            f"--count: {count} volumes of {show_shape(shape)} are more than the {MOST_VOXELS:,} "
            f"voxels that one page may hold. {fix if fitting else 'Crop the volumes'}."
        )


def _twin_of(case: Framed, others: Sequence[Framed]) -> Framed | None:
    for other in others:
        slices = zip(case.voxels, other.voxels, strict=True)
        if all(np.abs(np.subtract(*pair, dtype=float)).max() <= _ROUNDING for pair in slices):
            return other
    return None


def _distinct(side: Sequence[Candidate], most: int, rng: np.random.Generator) -> list[Framed]:
    drawn: list[Framed] = []
    with progress_bar("Drawing", most, "volume") as bar:
        for at in rng.permutation(len(side)):
            if twin := _twin_of(case := side[at](), drawn):
                say(f"Warning: {case.name} is the same volume as {twin.name}, and is left out.")
                continue
            drawn.append(case)
            bar.update()
            if len(drawn) == most:
                break
    return drawn


def draw_cases(
    sides: Sides, asked: int | None, rng: np.random.Generator
) -> tuple[list[Framed], list[Framed]]:
    """Return the real scans and the samples."""
    sizes = len(sides.real), len(sides.synthetic)
    count = asked or min(_USUAL_COUNT, 2 * min(sizes))
    _require_enough(count, *sizes)
    _require_room(count, sides.geometry.shape)
    real, synthetic = (_distinct(side, count // 2, rng) for side in (sides.real, sides.synthetic))
    for sample in synthetic:
        if twin := _twin_of(sample, real):
            raise InputError(
                f"{twin.name} and {sample.name} are the same volume, and one is in --real and one "
                "in --synthetic. Take it out of one."
            )
    if asked:
        _require_enough(asked, len(real), len(synthetic))
    half = min(len(real), len(synthetic))
    return real[:half], synthetic[:half]
