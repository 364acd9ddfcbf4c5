"""Dataclasses to objects."""

import copy
import math
from dataclasses import asdict

import torch
from accelerate import Accelerator

from unet3d.conditioning import make_conditioner
from unet3d.conditioning.none import Conditioner
from unet3d.config.data import preprocessing
from unet3d.config.schema import Config, DataConfig, HardwareConfig, TrainConfig
from unet3d.data.augment import Augmentation
from unet3d.data.cohort import Cohort
from unet3d.diffusion.schedules import make_scheduler, shift_for
from unet3d.errors import InputError
from unet3d.evaluation.figures import FEWEST_SCANS
from unet3d.evaluation.quality import QualityMeter
from unet3d.evaluation.scans import Scan
from unet3d.models.unet import UNet3DModel
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import say
from unet3d.runtime.devices import DTYPES
from unet3d.runtime.seeding import seed_default_generator
from unet3d.spaces import make_space
from unet3d.structs import AUGMENTATION_LABELS, Geometry, Shape, Vocabulary, encoded_shape
from unet3d.training.compilation import compile_blocks
from unet3d.training.optimizers import OptimizerSettings
from unet3d.training.parallel import FullySharded, Replicated, ShardedOptimizer
from unet3d.training.scaling import LossScale
from unet3d.training.schedule import LearningRate, scaled_rate
from unet3d.training.state import Progress, TrainState
from unet3d.training.step import StepSettings
from unet3d.training.weights import freeze

_ASSUMED_LABELS = 8
_FRAMING = ("spacing", "crop", "crop_margin", "check_hu", "trust")


def augmentation(data: DataConfig) -> Augmentation:
    return Augmentation(**asdict(data.augment))


def input_shape(config: Config) -> Shape:
    """The grid that the network is trained on."""
    return encoded_shape(config.data.shape, make_space(asdict(config.space)).factors)


def conditioner(config: Config, vocabulary: Vocabulary | None = None) -> Conditioner:
    """Without the data's vocabulary, a stand-in of about the right size serves for planning."""
    if vocabulary is None:
        count = 1 + (len(config.data.labels) if config.data.labels else _ASSUMED_LABELS)
        names = list(map(str, range(count)))
        vocabulary = Vocabulary(dict(zip(names, range(count), strict=True)), classes=names)
    return make_conditioner(asdict(config.condition), vocabulary, make_space(asdict(config.space)))


def plain_channels(config: Config) -> int:
    """The input channels that this model would have without its condition."""
    return conditioner(config).space.channels


def unet(config: Config, vocabulary: Vocabulary | None = None) -> UNet3DModel:
    """The same initial weights on every rank."""
    told, (depth, height, width) = conditioner(config, vocabulary), input_shape(config)
    channels = told.space.channels + told.generated_channels
    labelled = config.data.augment.tell_model or told.vector_length
    seed_default_generator(config.seed, "weights", device=torch.device("cpu"))
    model = UNet3DModel(
        sample_size=height if height == width else [height, width],
        sample_depth=depth,
        in_channels=channels + told.plane_channels,
        out_channels=channels,
        label_channels=AUGMENTATION_LABELS + told.vector_length if labelled else 0,
        **asdict(config.model),
    )
    model.set_fused(config.hardware.fused)
    if config.hardware.gradient_checkpointing:
        model.enable_gradient_checkpointing(levels=config.hardware.checkpoint_levels)
    return model


def pipeline(config: Config, model: UNet3DModel, cohort: Cohort) -> VolumePipeline:
    diffusion, geometry = config.diffusion, cohort.geometry(preprocessing(config.data))
    framing = {key: getattr(config.data, key) for key in _FRAMING}
    shift = diffusion.shift or shift_for(
        math.prod(encoded_shape(geometry.shape, conditioner(config).space.factors))
    )
    return VolumePipeline(
        model,
        make_scheduler(
            diffusion.timesteps,
            diffusion.schedule,
            diffusion.target,
            diffusion.zero_terminal_snr,
            shift,
        ),
        **asdict(geometry),
        space=asdict(config.space),
        condition=asdict(config.condition),
        vocabulary=asdict(cohort.vocabulary),
        framing=framing | {"crop_label": cohort.crop_label},
        sampler=diffusion.sampler,
        sampling_steps=diffusion.sampling_steps,
        times=diffusion.times,
        min_snr=diffusion.min_snr,
        trained_on="scans" if config.data.root else "phantoms",
    )


def wire_dtype(hardware: HardwareConfig, precision: str, on_gpu: bool) -> torch.dtype:
    """The type in which gradients are reduced."""
    wanted = hardware.compress_gradients
    if wanted is None:
        wanted = on_gpu and precision != "fp32"
    return DTYPES["bf16" if precision == "bf16" else "fp16"] if wanted else torch.float32


def train_state(
    config: Config, model: UNet3DModel, cohort: Cohort, precision: str, accelerator: Accelerator
) -> TrainState:
    train, hardware, device = config.train, config.hardware, accelerator.device
    freeze(model, train.freeze, needs_input=conditioner(config).plane_channels > 0)
    average = copy.deepcopy(model).requires_grad_(False).eval()
    average.to("cpu" if hardware.cpu_offload else device)
    if hardware.compile and (reason := compile_blocks(model, device)):
        say(f"Warning: torch.compile does not work here, so training goes on without it: {reason}")
    wire = torch.float32
    if accelerator.num_processes > 1:
        wire = wire_dtype(hardware, precision, device.type == "cuda")
    parallel: Replicated
    if hardware.sharding == "full":
        parallel = FullySharded(model.train(), accelerator, wire, hardware.cpu_offload)
    else:
        kind = ShardedOptimizer if hardware.sharding == "optimizer" else Replicated
        parallel = kind(model.train().to(device), accelerator, wire)
    betas = (train.betas[0], train.betas[1])
    settings = OptimizerSettings(train.optimizer, train.lr, betas, train.weight_decay)
    return TrainState(
        pipeline(config, model, cohort),
        pipeline(config, average, cohort),
        parallel.make_optimizer(settings),
        parallel,
        # Gradients that travel in fp16 need the scale as much as ones computed in it.
        LossScale() if precision == "fp16" or wire == torch.float16 else None,
    )


def step_settings(config: Config, rate: LearningRate, precision: str) -> StepSettings:
    train = config.train
    return StepSettings(
        config.seed,
        train.accumulation,
        rate,
        train.max_grad_norm,
        train.ema_decay,
        precision,
        config.diffusion.stratified,
    )


def learning_rate(
    train: TrainConfig, progress: Progress, cases: int, world_size: int
) -> LearningRate:
    """Epochs count samples, so their steps follow a change of batch or of process count."""
    global_batch = train.batch_size * train.accumulation * world_size
    steps = train.steps
    if train.epochs is not None:
        samples_left = max(train.epochs * cases - progress.position, 0)
        steps = progress.step + math.ceil(samples_left / global_batch)
    peak = scaled_rate(train.lr, global_batch, train.lr_scaling)
    return LearningRate(peak, train.warmup_steps, steps, train.lr_schedule)


def quality_meter(train: TrainConfig, cohort: Cohort, geometry: Geometry) -> QualityMeter | None:
    if not train.quality_samples:
        return None
    real = [Scan.cached(case, geometry) for case in (*cohort.training, *cohort.validation)]
    if len(real) < FEWEST_SCANS:
        raise InputError(
            f"train.quality_samples needs {FEWEST_SCANS} scans, and there are {len(real)}. Use 0."
        )
    return QualityMeter(real, geometry.window, train.quality_samples)
