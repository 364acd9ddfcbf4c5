"""Each key's type, range and rule on resuming. Its default and meaning are in config.yaml."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

from unet3d.config.types import (
    Count,
    CountOrZero,
    Fraction,
    Mark,
    NotNegative,
    OptionalPath,
    Plugin,
    Positive,
    Probability,
    Real,
    Sides,
    Text,
    Whole,
    all_positive,
    between,
    list_of,
    one_of,
    rule,
)
from unet3d.runtime.limits import MOST_PHANTOMS, MOST_SAMPLES

FORMAT_VERSION = 1
UNET, LINEAR_SCALE = "unet3d.UNet3DModel", "unet3d.IntensityScale"
STRETCHED_SCALE, AIR_MARGIN_SCALE = "unet3d.StretchedScale", "unet3d.AirMarginScale"
STAGE_NETWORK = "unet3d.StageNetwork"

_Spacing = Annotated[
    list[Real], list_of(3, all_positive, "[depth,height,width] in mm, each above 0")
]
_Names = Annotated[
    list[Text], rule(lambda v: 0 < len(set(v)) == len(v), "different labels, or null")
]
_Modality = Annotated[Text, one_of("ct", "mr", "pet")]
_Channels = Annotated[
    list[Text], rule(lambda v: 0 < len({*map(str.casefold, v)}) == len(v), "different names")
]
_Spellings = Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
_Shift = Annotated[Real, rule(lambda v: 0.1 <= v <= 100, "a number from 0.1 to 100, or null")]


@dataclass
class RunConfig:
    dir: OptionalPath
    wandb_project: Text | None


@dataclass
class AugmentConfig:
    flip_probability: Probability
    zoom_probability: Probability
    zoom_range: Annotated[
        list[Real], list_of(2, lambda v: 0.5 <= v[0] <= v[1] <= 2, "[low,high] between 0.5 and 2")
    ]
    tell_model: bool
    affine_probability: Probability


@dataclass
class DataConfig:
    root: Annotated[OptionalPath, Mark.FREE]  # What it holds is compared case by case.
    phantoms: Annotated[Whole, between(0, MOST_PHANTOMS)]
    modality: _Modality
    channels: _Channels | None
    source_modality: _Modality | None
    shape: Sides
    spacing: _Spacing | None
    spacing_tolerance: Annotated[Real, between(0, 0.2)]
    pooling: Sides
    patch: Sides | None
    window: Annotated[
        list[Real],
        list_of(2, lambda v: -32768 <= v[0] < v[1] <= 32767, "[low,high], low below high"),
    ]
    crop: Text | None
    crop_margin: NotNegative
    labels: _Names | None
    label_names: dict[Text, _Spellings] | None
    hu_slope: Positive
    hu_intercept: Annotated[Real, rule(math.isfinite, "a number")]
    check_hu: bool
    trust: Annotated[Text, one_of("auto", "qform", "sform")]
    mask_alignment: Annotated[Text, one_of("auto", "index", "world"), Mark.FREE]
    on_error: Annotated[Text, one_of("stop", "skip"), Mark.FREE]
    include_samples: bool
    validation_fraction: Fraction
    split_seed: Whole | None
    fold: CountOrZero | None
    limit: Count | None
    cache_dir: Annotated[OptionalPath, Mark.FREE, Mark.PER_MACHINE]
    augment: AugmentConfig
    intensity: Plugin


@dataclass
class ModelConfig(Plugin):
    block_out_channels: list[Whole]
    down_block_types: list[Text]
    up_block_types: list[Text]
    layers_per_block: Count
    norm_num_groups: Count
    dropout: Fraction
    attention_head_dim: Count
    planar_kernels: bool
    zero_init: bool
    input_skip: bool


@dataclass
class DiffusionConfig:
    timesteps: Annotated[Whole, between(2, 1_000_000)]
    schedule: Annotated[Text, one_of("linear", "cosine", "straight")]
    target: Annotated[Text, one_of("noise", "clean", "v", "flow")]
    zero_terminal_snr: bool
    shift: _Shift | None
    times: Annotated[Text, one_of("uniform", "logit-normal", "last")]
    stratified: bool
    min_snr: Positive | None
    sampler: Annotated[Text, one_of("ddpm", "ddim", "dpm++", "dpm++sde"), Mark.FREE]
    sampling_steps: Annotated[Count, Mark.FREE]
    step_placement: Annotated[Text, one_of("quadratic", "karras"), Mark.FREE]
    autoguidance: Annotated[Real, between(1, 100), Mark.FREE]


@dataclass
class SpaceConfig:
    name: Annotated[Text, one_of("voxel", "wavelet", "latent")]
    factors: Annotated[list[Whole], list_of(3, lambda v: set(v) <= {1, 2}, "three of 1 or 2")]
    detail_gain: Positive
    autoencoder: OptionalPath
    monai_range: Annotated[
        list[Real], list_of(2, lambda v: v[0] < v[1], "[low,high], low below high")
    ]
    tile: Annotated[Count, Mark.FREE]


@dataclass
class AutoencoderConfig:
    factors: Annotated[
        list[Whole],
        list_of(
            3,
            lambda v: set(v) <= {1, 2, 4, 8, 16} and max(v) > 1,
            "three of 1, 2, 4, 8 or 16, not all 1",
        ),
    ]
    widths: Annotated[list[Whole], rule(all_positive, "numbers above 0")]
    latent_channels: Count
    layers_per_block: Count
    patch: Sides
    edge_weight: NotNegative
    kl_weight: NotNegative


_Factors = Annotated[
    list[Whole],
    list_of(3, lambda v: set(v) <= {1, 2, 3, 4} and max(v) > 1, "three of 1 to 4, not all 1"),
]


@dataclass
class CascadeConfig:
    """What a stage cannot change on resuming is fixed by the keys that these are turned into."""

    factors: list[_Factors]
    steps: Annotated[list[Count], rule(len, "at least one number")]
    minutes: Annotated[list[Positive], rule(len, "at least one number, or null")] | None
    widths: Annotated[list[Whole], list_of(2, all_positive, "[fine,coarse], each 1 or more")]
    blocks: Count
    patch: Sides
    batch_size: Count
    lr: Positive
    sampling_steps: Annotated[Whole, between(1, 1000)]
    coarse: OptionalPath


@dataclass
class ConditionConfig(Plugin):
    name: Annotated[Text, one_of("none", "mask", "joint", "class", "inpaint", "lesion")]
    drop_probability: Fraction
    guidance: Annotated[Real, between(0, 100), Mark.FREE]
    regions: Annotated[Text, one_of("random", "labels", "both")]
    label_head: bool


@dataclass
class TrainConfig:
    part: Annotated[Text, one_of("diffusion", "autoencoder"), Mark.FIXED]
    steps: Count
    epochs: Positive | None
    minutes: Positive | None
    batch_size: Count
    accumulation: Count
    optimizer: Annotated[Text, one_of("adamw", "muon"), Mark.FIXED]
    lr: Positive
    lr_schedule: Annotated[Text, one_of("cosine", "constant", "wsd")]
    lr_scaling: Annotated[Text, one_of("none", "sqrt", "linear")]
    warmup_steps: CountOrZero
    betas: Annotated[
        list[Real],
        list_of(2, lambda v: all(0 <= b < 1 for b in v), "two numbers from 0 to below 1"),
    ]
    weight_decay: NotNegative
    max_grad_norm: Positive | None
    ema_decay: Fraction
    init_from: OptionalPath
    freeze: Annotated[list[Text], Mark.FIXED]
    checkpoint_every: Count
    keep_checkpoints: Count
    validate_every: CountOrZero
    validation_cases: Count
    quality_samples: Annotated[
        Whole,
        rule(lambda v: v == 0 or 4 <= v <= MOST_SAMPLES, f"0, or 4 to {MOST_SAMPLES:,}"),
    ]
    stop_early: bool
    preview_every: CountOrZero
    preview_count: Annotated[Whole, between(1, 1000)]
    preview_steps: Count
    max_skipped_steps: Count


@dataclass
class HardwareConfig:
    device: Annotated[Text, one_of("auto", "cuda", "cpu")]
    precision: Annotated[Text, one_of("auto", "fp32", "fp16", "bf16")]
    fused: bool
    compile: bool
    gradient_checkpointing: bool
    checkpoint_levels: Count | None
    compress_gradients: bool | None
    sharding: Annotated[Text, one_of("none", "optimizer", "full")]
    cpu_offload: bool
    check_memory: bool
    workers: Annotated[CountOrZero | None, Mark.PER_MACHINE]
    threads: Annotated[Count | None, Mark.PER_MACHINE]
    transport: Annotated[Text, one_of("auto", "p2p", "shm", "socket")]
    preflight: bool


@dataclass
class WatchdogConfig:
    enabled: bool
    timeout: Positive | None
    join_timeout: Positive
    memory_reserve_gib: NotNegative | None


@dataclass
class Config:
    format_version: Whole
    seed: Annotated[Whole, Mark.FIXED]
    run: RunConfig
    data: Annotated[DataConfig, Mark.FIXED]
    model: Annotated[ModelConfig, Mark.FIXED]
    diffusion: Annotated[DiffusionConfig, Mark.FIXED]
    loss: Annotated[Plugin, Mark.FIXED]
    space: Annotated[SpaceConfig, Mark.FIXED]
    autoencoder: Annotated[AutoencoderConfig, Mark.FIXED]
    condition: Annotated[ConditionConfig, Mark.FIXED]
    cascade: CascadeConfig
    train: TrainConfig
    hardware: HardwareConfig
    watchdog: Annotated[WatchdogConfig, Mark.PER_MACHINE]

    @property
    def split_seed(self) -> int:
        return self.seed if self.data.split_seed is None else self.data.split_seed

    @property
    def trains_autoencoder(self) -> bool:
        return self.train.part == "autoencoder"

    @property
    def needs_autoencoder(self) -> bool:
        """Whether it is to run on latents, and their autoencoder has yet to be trained."""
        is_lacking = self.space.name == "latent" and self.space.autoencoder is None
        return is_lacking and not self.trains_autoencoder

    @property
    def keeps_guide(self) -> bool:
        return self.diffusion.autoguidance != 1 and not self.trains_autoencoder

    @property
    def plugins(self) -> list[Plugin]:
        """The sections that name a class."""
        sections = (self.model, self.loss, self.condition, self.data.intensity)
        return [section for section in sections if section.class_name]
