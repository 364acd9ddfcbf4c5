"""Choose among voxels, wavelets, latents and patches, and shape a model for the choice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from unet3d.checks.planner.job import JobPlan
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.targets import choose_target
from unet3d.config.keys import with_keys
from unet3d.config.load import load_config
from unet3d.config.schema import UNET, Config, DataConfig
from unet3d.jobs.propose.sizing import count_weights
from unet3d.runtime.errors import InputError
from unet3d.structs import encoded_shape

_COARSEST_SIZE = 4
_THIN = 16
# Beyond this many positions a step takes too long, even where it fits.
_MOST_POSITIONS = 2**20
# An autoencoder is a second model to learn. With fewer scans, patches make more of each.
_FEWEST_FOR_LATENTS = 50
_FEW_SCANS, _WARPED_SHARE = 80, 0.5
# A network gets no more weights than its scans have voxels, and no more than this many a scan.
_WEIGHTS_A_SCAN = 500_000
_WIDTH_LIMITS = (384, 256, 192, 128, 64)  # Multiples of an attention head's channels.
_FEWEST_LEVELS = 3
_VOXELS_A_CPU_STEP = 2**17
_COUNTED_IN_STEPS = ("steps", "validate_every", "preview_every")
# The experiment, its model for a coarser grid, and the most voxels that it takes as they are.
_ON_A_CPU = ("quick", "small-wavelet", 2**17)
_ON_A_CARD = ("full", "reference-wavelet", 2**21)


class Choice(NamedTuple):
    config: Config
    reason: str


def block_axes(shape: Sequence[int], spacing: Sequence[float], most_levels: int) -> list[str]:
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


def _with_model(
    config: Config, spacing: Sequence[float], factors: Sequence[int], levels: int
) -> Config:
    """The experiment's first widths, on as many levels as the network's input can use."""
    shape = encoded_shape(config.data.example_shape, factors)
    axes = block_axes(shape, [a * b for a, b in zip(spacing, factors, strict=True)], levels)
    attends = any(name.startswith("Attn") for name in config.model.down_block_types)
    attention = (
        len(axes) - 2 if attends and levels == len(config.model.block_out_channels) else None
    )
    down = [f"{'Attn' * (level == attention)}DownBlock{kind}" for level, kind in enumerate(axes)]
    # An up block undoes the resampling of the level below it; the last has none to undo.
    up = [
        f"{'Attn' * (level == attention)}UpBlock{axes[max(level - 1, 0)]}"
        for level in reversed(range(len(axes)))
    ]
    widths = config.model.block_out_channels[: len(axes)]
    model = replace(
        config.model, block_out_channels=widths, down_block_types=down, up_block_types=up
    )
    return replace(config, model=model)


def _scaled_up(config: Config) -> Config:
    """Fit a recipe for tiny volumes to larger ones, whose steps take longer on a CPU."""
    shape, widths = config.data.shape, list(config.model.block_out_channels)
    while max(shape) / 2 ** (len(widths) - 1) > 2 * _COARSEST_SIZE:  # Or no level sees it whole.
        widths.append(widths[-1] + widths[0])
    train = config.train
    if train.batch_size * math.prod(shape) > _VOXELS_A_CPU_STEP:  # One volume is batch enough.
        counts = {key: getattr(train, key) * train.batch_size for key in _COUNTED_IN_STEPS}
        train = replace(train, batch_size=1, **counts)
    return replace(config, model=replace(config.model, block_out_channels=widths), train=train)


def _narrowed(config: Config, cases: int) -> Config:
    """Narrow the widest levels until the network is no larger than so many scans call for."""
    budget = cases * min(math.prod(config.data.shape), _WEIGHTS_A_SCAN)
    for limit in _WIDTH_LIMITS:
        widths = config.model.block_out_channels
        if max(widths) > limit:
            if count_weights(config) <= budget:
                break
            narrower = [min(width, limit) for width in widths]
            config = replace(config, model=replace(config.model, block_out_channels=narrower))
    return config


def with_warps(config: Config, patients: int) -> Config:
    """Turn on small affine warps for few scans, wherever the model can be told of them."""
    data, is_whole = config.data, not config.data.patch and config.space.name != "latent"
    can_tell = config.model.class_name == UNET and not config.condition.class_name
    if patients >= _FEW_SCANS or not (is_whole and can_tell and data.augment.tell_model):
        return config
    augment = replace(data.augment, affine_probability=_WARPED_SHARE)
    return replace(config, data=replace(data, augment=augment))


def _candidates(
    base: Config, spacing: Sequence[float], cases: int, levels: int, wanted: str | None
) -> Iterator[tuple[Config, str]]:
    """The better first. `wanted` is the space that the user asked for, if any."""
    data, space = base.data, base.space
    thick = spacing[0] >= 2 * min(spacing[1:]) and data.shape[0] < _THIN
    factors = [1 if thick or data.shape[0] < _COARSEST_SIZE else 2, 2, 2]
    base = replace(base, space=replace(space, factors=factors))
    if data.patch:
        yield _with_model(base, spacing, factors, levels), "patches: as given"
        return
    if math.prod(encoded_shape(data.shape, factors)) <= _MOST_POSITIONS:
        yield _with_model(base, spacing, factors, levels), "wavelets: voxels would be too slow"
    if cases >= _FEWEST_FOR_LATENTS or wanted == "latent":
        unzoomed = replace(data, augment=replace(data.augment, zoom_probability=0.0))
        compression = [2 if spacing[0] >= 2 * min(spacing[1:]) and data.shape[0] <= 64 else 4, 4, 4]
        latent = replace(
            base,
            data=unzoomed,
            space=replace(space, name="latent"),
            autoencoder=replace(base.autoencoder, factors=compression),
        )
        yield (
            _with_model(latent, spacing, compression, levels),
            "latents: whole volumes are too large",
        )
    base = replace(base, train=replace(base.train, quality_samples=4))  # Sampling is slow.
    for side in (128, 96, 64, 32):
        patched = replace(base, data=replace(data, patch=[min(size, side) for size in data.shape]))
        reason = "patches: whole volumes are too large, and latents need more scans or memory"
        yield _with_model(patched, spacing, factors, levels), reason


def _choices(
    data: DataConfig, spacing: Sequence[float], cases: int, on_a_card: bool, wanted: str | None
) -> Iterator[Choice]:
    experiment, on_wavelets, most_voxels = _ON_A_CARD if on_a_card else _ON_A_CPU
    base = replace(load_config([f"experiment={experiment}"]), data=data)
    if wanted == "voxel" or (math.prod(data.shape) <= most_voxels and not data.patch):
        config = base if on_a_card else _scaled_up(base)
        config = _with_model(config, spacing, (1, 1, 1), len(config.model.block_out_channels))
        yield Choice(config, "voxels: they give the truest texture")
    coarser = load_config([f"experiment={experiment}", f"model={on_wavelets}", "space=wavelet"])
    base = replace(coarser, data=data)
    deepest = len(base.model.block_out_channels)
    # Dropping the widest levels is the last resort.
    for levels in range(deepest, _FEWEST_LEVELS - 1, -1):
        for config, reason in _candidates(base, spacing, cases, levels, wanted):
            yield Choice(config, reason)


def first_that_fits(
    data: DataConfig,
    spacing: Sequence[float],
    cases: int,
    gpu_gib: float | None,
    asked: Mapping[str, Any] = {},
) -> Choice | None:
    """`spacing` is the grid's, or the median that resizing gives. `asked` keys are the user's."""
    wanted = asked.get("space.name")
    for choice in _choices(data, spacing, cases, gpu_gib is not None, wanted):
        if wanted not in (None, choice.config.space.name):
            continue
        config = _narrowed(with_keys(choice.config, asked), cases)
        if gpu_gib is None or JobPlan(config, _planner(gpu_gib)).fits:
            reason = f"{wanted} space: as given" if wanted else choice.reason
            return Choice(config, reason)
    return None


def choose_strategy(
    data: DataConfig,
    spacing: Sequence[float],
    cases: int,
    gpu_gib: float | None,
    asked: Mapping[str, Any] = {},
) -> Choice:
    if choice := first_that_fits(data, spacing, cases, gpu_gib, asked):
        return choice
    raise InputError(
        f"No model for these scans fits in {gpu_gib:g} GiB. Give a smaller data.shape."
    )


@cache
def _planner(gpu_gib: float) -> Planner:
    """Shared, so that nothing is counted twice."""
    return Planner(choose_target(None, gpu_gib, 2))
