"""Each key's type, range and rule on resuming. Its default and meaning are in config.yaml."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from unet3d.config.types import (
    THREE,
    TWO,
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
    Section,
    Sides,
    Text,
    Whole,
    rule,
)
from unet3d.runtime.limits import MOST_PHANTOMS, MOST_SAMPLES

FORMAT_VERSION = 1
UNET, LINEAR_SCALE = "unet3d.UNet3DModel", "unet3d.IntensityScale"
STRETCHED_SCALE, AIR_MARGIN_SCALE = "unet3d.StretchedScale", "unet3d.AirMarginScale"
STAGE_NETWORK = "unet3d.StageNetwork"

_RISING = rule(lambda v: v[0] < v[1], "[low,high], low below high")
_NOT_ALL_ONE = rule(lambda v: max(v) > 1, "a factor above 1 along some axis")
_Spacing = Annotated[list[Positive], THREE]
_Names = Annotated[
    list[Text], rule(lambda v: 0 < len(set(v)) == len(v), "different labels, or null")
]
_Modality = Literal["ct", "mr", "pet"]
_Channels = Annotated[
    list[Text], rule(lambda v: 0 < len({*map(str.casefold, v)}) == len(v), "different names")
]
_Spellings = Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
_Shift = Annotated[Real, Field(ge=0.1, le=100)]


@dataclass
class RunConfig(Section):
    dir: OptionalPath
    wandb_project: Text | None


@dataclass
class AugmentConfig(Section):
    flip_probability: Probability
    zoom_probability: Probability
    zoom_range: Annotated[
        list[Annotated[Real, Field(ge=0.5, le=2)]], TWO, rule(lambda v: v[0] <= v[1], "[low,high]")
    ]
    tell_model: bool
    affine_probability: Probability


@dataclass
class DataConfig(Section):
    root: Annotated[OptionalPath, Mark.FREE]  # What it holds is compared case by case.
    phantoms: Annotated[Whole, Field(ge=0, le=MOST_PHANTOMS)]
    modality: _Modality
    channels: _Channels | None
    source_modality: _Modality | None
    shape: Sides
    spacing: _Spacing | None
    spacing_tolerance: Annotated[Real, Field(ge=0, le=0.2)]
    pooling: Sides
    patch: Sides | None
    window: Annotated[list[Annotated[Real, Field(ge=-32768, le=32767)]], TWO, _RISING]
    crop: Text | None
    crop_margin: NotNegative
    labels: _Names | None
    label_names: dict[Text, _Spellings] | None
    hu_slope: Positive
    hu_intercept: Real
    check_hu: bool
    trust: Literal["auto", "qform", "sform"]
    mask_alignment: Annotated[Literal["auto", "index", "world"], Mark.FREE]
    on_error: Annotated[Literal["stop", "skip"], Mark.FREE]
    include_samples: bool
    validation_fraction: Fraction
    split_seed: Whole | None
    fold: CountOrZero | None
    limit: Count | None
    cache_dir: Annotated[OptionalPath, Mark.FREE, Mark.PER_MACHINE]
    augment: AugmentConfig
    intensity: Plugin

    @property
    def example_shape(self) -> list[int]:
        """That of a training example: a patch, as far as it fits, or else the whole volume."""
        return list(map(min, self.patch or self.shape, self.shape))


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
class DiffusionConfig(Section):
    timesteps: Annotated[Whole, Field(ge=2, le=1_000_000)]
    schedule: Literal["linear", "cosine", "straight"]
    target: Literal["noise", "clean", "v", "flow"]
    zero_terminal_snr: bool
    shift: _Shift | None
    times: Literal["uniform", "logit-normal", "last"]
    stratified: bool
    min_snr: Positive | None
    sampler: Annotated[Literal["ddpm", "ddim", "dpm++", "dpm++sde"], Mark.FREE]
    sampling_steps: Annotated[Count, Mark.FREE]
    step_placement: Annotated[Literal["quadratic", "karras"], Mark.FREE]
    autoguidance: Annotated[Real, Field(ge=1, le=100), Mark.FREE]


@dataclass
class SpaceConfig(Section):
    name: Literal["voxel", "wavelet", "latent"]
    factors: Annotated[list[Annotated[Count, Field(le=2)]], THREE]
    detail_gain: Positive
    autoencoder: OptionalPath
    monai_range: Annotated[list[Real], TWO, _RISING]
    tile: Annotated[Count, Mark.FREE]


@dataclass
class AutoencoderConfig(Section):
    factors: Annotated[
        list[Whole],
        THREE,
        rule(lambda v: set(v) <= {1, 2, 4, 8, 16}, "1, 2, 4, 8 or 16"),
        _NOT_ALL_ONE,
    ]
    widths: list[Count]
    latent_channels: Count
    layers_per_block: Count
    patch: Sides
    edge_weight: NotNegative
    kl_weight: NotNegative


_Factors = Annotated[list[Annotated[Count, Field(le=4)]], THREE, _NOT_ALL_ONE]


@dataclass
class AtlasConfig(Section):
    enabled: bool
    numbers: list[Text]


@dataclass
class CascadeConfig(Section):
    """What a stage cannot change on resuming is fixed by the keys that these are turned into."""

    factors: list[_Factors]
    steps: Annotated[list[Count], Field(min_length=1)]
    minutes: Annotated[list[Positive], Field(min_length=1)] | None
    widths: Annotated[list[Count], TWO]
    blocks: Count
    patch: Sides
    batch_size: Count
    lr: Positive
    sampling_steps: Annotated[Whole, Field(ge=1, le=1000)]
    coarse: OptionalPath


@dataclass
class ConditionConfig(Plugin):
    name: Literal["none", "mask", "joint", "class", "inpaint", "lesion"]
    drop_probability: Fraction
    guidance: Annotated[Real, Field(ge=0, le=100), Mark.FREE]
    regions: Literal["random", "labels", "both"]
    label_head: bool


@dataclass
class TrainConfig(Section):
    part: Annotated[Literal["diffusion", "autoencoder"], Mark.FIXED]
    steps: Count
    epochs: Positive | None
    minutes: Positive | None
    batch_size: Count
    accumulation: Count
    optimizer: Annotated[Literal["adamw", "muon"], Mark.FIXED]
    lr: Positive
    lr_schedule: Literal["cosine", "constant", "wsd"]
    lr_scaling: Literal["none", "sqrt", "linear"]
    warmup_steps: CountOrZero
    betas: Annotated[list[Fraction], TWO]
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
    preview_count: Annotated[Whole, Field(ge=1, le=1000)]
    preview_steps: Count
    max_skipped_steps: Count


@dataclass
class HardwareConfig(Section):
    device: Literal["auto", "cuda", "cpu"]
    precision: Literal["auto", "fp32", "fp16", "bf16"]
    fused: bool
    compile: bool
    gradient_checkpointing: bool
    checkpoint_levels: Count | None
    compress_gradients: bool | None
    sharding: Literal["none", "optimizer", "full"]
    cpu_offload: bool
    check_memory: bool
    workers: Annotated[CountOrZero | None, Mark.PER_MACHINE]
    threads: Annotated[Count | None, Mark.PER_MACHINE]
    transport: Literal["auto", "p2p", "shm", "socket"]
    preflight: bool


@dataclass
class WatchdogConfig(Section):
    enabled: bool
    timeout: Positive | None
    join_timeout: Positive
    memory_reserve_gib: NotNegative | None


@dataclass
class Config(Section):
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
    atlas: Annotated[AtlasConfig, Mark.FIXED]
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
