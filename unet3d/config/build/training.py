"""How it is trained: the stream, the optimiser and their settings."""

import copy
import math
from dataclasses import asdict, replace
from pathlib import Path

import torch
from accelerate import Accelerator

from unet3d.config.build.diffusion import Blueprint
from unet3d.config.data import preprocessing
from unet3d.config.schema import Config, HardwareConfig, TrainConfig
from unet3d.data.stream import loader
from unet3d.data.stream.augment import Augmentation
from unet3d.data.stream.examples import ExampleStream, with_labelled_repeated
from unet3d.data.stream.sides import Mirror
from unet3d.evaluation.scans import RealScans
from unet3d.evaluation.scorecard import Scorecard
from unet3d.models.network import Network
from unet3d.runtime.console import say
from unet3d.runtime.devices import DTYPES
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.structs import AUGMENTATION, MASK
from unet3d.training.compilation import compile_blocks
from unet3d.training.finetuning import freeze
from unet3d.training.optimizers import OptimizerSettings
from unet3d.training.parallel import FullySharded, Replicated, ShardedOptimizer
from unet3d.training.scaling import LossScale
from unet3d.training.schedule import LearningRate, scaled_rate
from unet3d.training.state import Progress, StepSettings, TrainState


def stream(blueprint: Blueprint) -> ExampleStream:
    config, cohort = blueprint.config, blueprint.cases
    is_cached = cohort.training[0].precomputed_path is not None
    augmentation = Augmentation(**asdict(config.data.augment))
    if cohort.one_sided:
        augmentation = replace(augmentation, flip_probability=0.0)
    vocabulary = replace(cohort.vocabulary, reads=dict(blueprint.streamed()))
    return ExampleStream(
        with_labelled_repeated(cohort.training) if MASK in vocabulary.reads else cohort.training,
        augmentation,
        config.seed,
        vocabulary,
        blueprint.patch,
        reads_voxels=not is_cached or blueprint.conditioner.reads_voxels,
        mirror=Mirror.of(cohort.twins, cohort.label_names, cohort.vocabulary.classes),
        prefers=blueprint.patches_prefer,
    )


def worker_limits(config: Config, stream: ExampleStream, local_ranks: int) -> dict[str, int]:
    batch_bytes = 4 * config.train.batch_size * math.prod(stream.patch or config.data.shape)
    return loader.worker_limits(batch_bytes, local_ranks)


def reduce_dtype(hardware: HardwareConfig, precision: str, on_gpu: bool) -> torch.dtype:
    """The type in which gradients are reduced."""
    wanted = hardware.compress_gradients
    if wanted is None:
        wanted = on_gpu and precision != "fp32"
    return DTYPES["bf16" if precision == "bf16" else "fp16"] if wanted else torch.float32


def train_state(
    blueprint: Blueprint, network: Network, precision: str, accelerator: Accelerator
) -> TrainState:
    config, device = blueprint.config, accelerator.device
    train, hardware = config.train, config.hardware
    unused = () if config.data.augment.tell_model else AUGMENTATION
    freeze(network, train.freeze, blueprint.channels(), unused)
    ema = copy.deepcopy(network).requires_grad_(False).eval()
    ema.to("cpu" if hardware.cpu_offload else device)
    if hardware.compile and (reason := compile_blocks(network, device)):
        say(f"Warning: torch.compile does not work here, so training goes on without it: {reason}")
    reduced_in = torch.float32
    if accelerator.num_processes > 1:
        reduced_in = reduce_dtype(hardware, precision, device.type == "cuda")
    parallel: Replicated
    if hardware.sharding == "full":
        parallel = FullySharded(network.train(), accelerator, reduced_in, hardware.cpu_offload)
    else:
        kind = ShardedOptimizer if hardware.sharding == "optimizer" else Replicated
        parallel = kind(network.train().to(device), accelerator, reduced_in)
    betas, boundary = (train.betas[0], train.betas[1]), ema.boundary_parameters()
    settings = OptimizerSettings(train.optimizer, train.lr, betas, train.weight_decay, boundary)
    return TrainState(
        blueprint.task(ema),
        network,
        ema,
        blueprint.export(ema),
        parallel.make_optimizer(settings),
        parallel,
        # Gradients that travel in fp16 need the scale as much as ones computed in it.
        LossScale() if precision == "fp16" or reduced_in == torch.float16 else None,
    )


def step_settings(
    config: Config, rate: LearningRate, precision: str, placement: Placement, heartbeat: Heartbeat
) -> StepSettings:
    train = config.train
    return StepSettings(
        config.seed,
        train.accumulation,
        rate,
        train.max_grad_norm,
        train.ema_decay,
        precision,
        config.diffusion.stratified,
        placement,
        heartbeat,
    )


def learning_rate(
    train: TrainConfig, progress: Progress, cases: int, world_size: int
) -> LearningRate:
    """Epochs count examples, so their steps follow a change of batch or of process count."""
    global_batch = train.batch_size * train.accumulation * world_size
    steps = train.steps
    if train.epochs is not None:
        examples_left = max(train.epochs * cases - progress.position, 0)
        steps = progress.step + math.ceil(examples_left / global_batch)
    peak = scaled_rate(train.lr, global_batch, train.lr_scaling)
    return LearningRate(peak, train.warmup_steps, steps, train.lr_schedule)


def scorecard(blueprint: Blueprint, run: Path | None = None) -> Scorecard | None:
    """Return None where scores would say nothing, as for inpainted samples, which are real."""
    config, cohort, conditioner = blueprint.config, blueprint.cases, blueprint.conditioner
    can_score = blueprint.samples and conditioner.generates_whole_scans and cohort.real_training
    if not (config.train.quality_samples and can_score):
        return None
    real = RealScans.of(cohort, preprocessing(config.data))
    # A local network does not decide the layout that the score mostly sees, so it would rank noise.
    ranks, margin = not blueprint.is_local, blueprint.pipeline_class.screen_margin
    return Scorecard(real, config.train.quality_samples, run, ranks, margin)
