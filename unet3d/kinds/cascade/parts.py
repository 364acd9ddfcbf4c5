"""A cascade's config as a list of ordinary runs: the base model, and each super-resolution stage.

`data` describes the final grid. `model`, `diffusion` and `train` describe the base model, and
`cascade` the stages. The last stage's run is `run.dir` itself, and the others lie inside it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.config.keys import defaults
from unet3d.config.schema import STAGE_NETWORK, AtlasConfig, CascadeConfig, Config, DataConfig
from unet3d.config.source_model import SourceModel
from unet3d.config.stored import part_folder
from unet3d.config.types import Plugin

_MOST_WARMUP_STEPS = 100
_VALIDATIONS = 4


def combined(stages: Sequence[Sequence[int]]) -> list[int]:
    """Return each axis's factor over all of these stages."""
    return [math.prod(factors[axis] for factors in stages) for axis in range(3)]


def pooled(data: DataConfig, factors: Sequence[int]) -> DataConfig:
    """Return the settings of a grid whose voxels are the means of blocks of `data`'s."""
    spacing = data.spacing and [side * n for side, n in zip(data.spacing, factors, strict=True)]
    return replace(
        data,
        shape=[size // n for size, n in zip(data.shape, factors, strict=True)],
        spacing=spacing,
        pooling=combined([data.pooling, factors]),
    )


def cascade_obstacles(config: Config) -> Iterator[str]:
    """Yield the reasons for which this job cannot be a cascade, whatever its stages."""
    if len(config.data.channels or ()) > 1:
        yield "A cascade makes one image of each case. Name only one in data.channels."
    if config.condition.name in ("inpaint", "lesion") or config.condition.class_name:
        yield "A cascade generates whole scans. Use condition=none, class, mask or joint."
    if config.trains_autoencoder:
        yield "An autoencoder has no stages. Use cascade.factors=[] with train.part=autoencoder."


def cascade_problems(config: Config) -> Iterator[str]:
    cascade, data = config.cascade, config.data
    if not cascade.factors:
        if cascade.coarse:
            yield "cascade.coarse needs cascade.factors, as in [[2,2,2]]. Set them."
        return
    total = combined(cascade.factors)
    if any(size % factor for size, factor in zip(data.shape, total, strict=True)):
        yield f"data.shape is {data.shape}. For these cascade.factors, use multiples of {total}."
    for key, numbers in {"steps": cascade.steps, "minutes": cascade.minutes}.items():
        if numbers and len(numbers) not in (1, len(cascade.factors)):
            yield f"cascade.{key} needs one number, or one for each of cascade.factors."
    yield from cascade_obstacles(config)
    if config.train.init_from and cascade.coarse:
        yield "train.init_from fine-tunes every part, and cascade.coarse keeps a base. Set one."


def _no_cascade() -> CascadeConfig:
    prefix = "cascade."
    keys = {k.removeprefix(prefix): v for k, v in defaults().items() if k.startswith(prefix)}
    return CascadeConfig(**keys)


def _stage(config: Config, number: int, coarse: str) -> Config:
    """Return the run of the stage with `cascade.factors[number]`, above the model in `coarse`."""
    cascade, train = config.cascade, config.train
    factors, steps = cascade.factors[number], cascade.steps[number % len(cascade.steps)]
    minutes = cascade.minutes[number % len(cascade.minutes)] if cascade.minutes else None
    data = pooled(config.data, combined(cascade.factors[number + 1 :]))
    sides = zip(cascade.patch, factors, data.shape, strict=True)
    augment = replace(data.augment, zoom_probability=0.0, affine_probability=0.0, tell_model=False)
    network = {"factors": factors, "widths": cascade.widths, "coarse_blocks": cascade.blocks}
    interval = min(math.ceil(steps / _VALIDATIONS), 5000)
    return replace(
        config,
        cascade=replace(cascade, factors=[factors], steps=[steps], minutes=None, coarse=coarse),
        data=replace(data, patch=[min(side * n, size) for side, n, size in sides], augment=augment),
        model=replace(config.model, class_name=STAGE_NETWORK, options=network),
        atlas=AtlasConfig(enabled=False, numbers=[]),
        space=replace(config.space, name="voxel", autoencoder=None),
        loss=Plugin("unet3d.SquaredError", {}),
        condition=replace(config.condition, drop_probability=0.0, guidance=1.0),
        diffusion=replace(
            config.diffusion,
            timesteps=1000,
            schedule="cosine",
            target="v",
            zero_terminal_snr=False,
            shift=0.4,  # Fine detail forms at low noise, so training spends more time there.
            times="uniform",
            stratified=True,
            min_snr=None,
            sampler="dpm++",
            sampling_steps=cascade.sampling_steps,
            step_placement="karras",
            autoguidance=1.0,
        ),
        train=replace(
            train,
            steps=steps,
            epochs=None,
            minutes=minutes,
            batch_size=cascade.batch_size,
            accumulation=1,
            optimizer="muon",
            lr=cascade.lr,
            lr_scaling="none",
            warmup_steps=min(_MOST_WARMUP_STEPS, steps // 10),
            betas=[0.9, 0.99],
            freeze=[],
            checkpoint_every=interval,
            validate_every=interval if train.validate_every else 0,
            quality_samples=0,
            preview_every=steps if train.preview_every else 0,  # Each one runs the whole cascade.
            preview_count=min(train.preview_count, 2),
        ),
        # A stage is too small for these to save anything.
        hardware=replace(config.hardware, sharding="none", cpu_offload=False),
    )


def stage_configs(config: Config, folder: Path) -> list[Config]:
    """Return the runs to train in turn."""
    cascade = config.cascade

    # In fine-tuning, each part starts from the same part of the source, if that has one.
    source = config.train.init_from
    sources = iter(SourceModel(Path(source).expanduser()).parts if source else ())

    def run_in(run: Config, path: Path) -> Config:
        part = next(sources, None)
        train = replace(run.train, init_from=str(part.path) if part else None)
        return replace(run, train=train, run=replace(run.run, dir=str(path)))

    runs, coarse = [], cascade.coarse
    if coarse is None:
        data = pooled(config.data, combined(cascade.factors))
        path = part_folder(folder, 0)
        runs.append(run_in(replace(config, data=data, cascade=_no_cascade()), path))
        coarse = str(path)
    for number in range(len(cascade.factors)):
        is_last = number + 1 == len(cascade.factors)
        path = folder if is_last else part_folder(folder, number + 1)
        runs.append(run_in(_stage(config, number, coarse), path))
        coarse = str(path)
    return runs
