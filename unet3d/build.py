"""Dataclasses to objects."""

import copy
import math
from dataclasses import asdict

import torch

from unet3d.conditioning import CONDITIONERS
from unet3d.config.data import preprocessing
from unet3d.config.schema import Config, DataConfig, TrainConfig
from unet3d.data.augment import Augmentation
from unet3d.diffusion.ddpm import make_scheduler
from unet3d.models.unet import UNet3DModel
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.seeding import seed_default_generator
from unet3d.spaces import SPACES
from unet3d.structs import Geometry
from unet3d.training.optimizers import make_optimizer
from unet3d.training.schedule import LearningRate, scaled_rate
from unet3d.training.state import Progress, TrainState


def augmentation(data: DataConfig) -> Augmentation:
    low, high = data.augment.zoom_range
    return Augmentation(data.augment.flip_probability, data.augment.zoom_probability, (low, high))


def unet(config: Config) -> UNet3DModel:
    """The same initial weights on every rank."""
    space = SPACES[config.space.name]()
    depth, height, width = space.encoded_shape(preprocessing(config.data).shape)
    seed_default_generator(config.seed, "weights", device=torch.device("cpu"))
    model = UNet3DModel(
        sample_size=height if height == width else [height, width],
        sample_depth=depth,
        in_channels=space.channels + CONDITIONERS[config.condition.name]().extra_channels,
        out_channels=space.channels,
        **asdict(config.model),
    )
    if config.hardware.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model


def pipeline(config: Config, model: UNet3DModel, geometry: Geometry) -> VolumePipeline:
    diffusion = config.diffusion
    return VolumePipeline(
        model,
        make_scheduler(diffusion.timesteps, diffusion.schedule, diffusion.target),
        **asdict(geometry),
        space=config.space.name,
        condition=config.condition.name,
        sampler=diffusion.sampler,
        sampling_steps=diffusion.sampling_steps,
        trained_on="scans" if config.data.root else "phantoms",
    )


def train_state(
    config: Config, model: UNet3DModel, geometry: Geometry, precision: str
) -> TrainState:
    """`model` is already on its device."""
    train = config.train
    optimizer = make_optimizer(
        train.optimizer,
        model,
        lr=train.lr,
        betas=(train.betas[0], train.betas[1]),
        weight_decay=train.weight_decay,
    )
    average = copy.deepcopy(model).requires_grad_(False).eval()
    return TrainState(
        pipeline(config, model, geometry),
        pipeline(config, average, geometry),
        optimizer,
        torch.amp.GradScaler(model.device.type, enabled=precision == "fp16"),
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
