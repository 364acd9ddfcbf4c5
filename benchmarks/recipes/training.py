"""Train one recipe with the product's own step, and keep samples at fixed times."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator

from benchmarks.contenders import monai_unet
from unet3d import VolumePipeline, build
from unet3d.config.schema import Config
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.stream import rank_positions
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.spaces.latent import LatentSpace
from unet3d.startup.data import new_cohort, survey_data
from unet3d.startup.latents import cache_latents
from unet3d.training.step import Stepper

SAMPLES = 32


def _with_monai_inside(config: Config) -> torch.nn.Module:
    """MONAI's UNet behind our model's interface. Its DDPM scheduler is the classic recipe's."""
    model = build.unet(config)
    for name, _ in list(model.named_children()):
        delattr(model, name)
    model.inner = monai_unet(config, "cpu")

    class Shell(type(model)):
        def forward(self, sample, timestep, labels=None):
            return SimpleNamespace(sample=self.inner(sample, timestep.expand(len(sample))))

    model.__class__ = Shell
    return model


def write_samples(pipeline: VolumePipeline, folder: Path, steps: int, **options: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, volume in enumerate(pipeline.sample(SAMPLES, steps=steps, **options)):
        write_nifti(folder / f"{index:02d}.nii.gz", volume, "SYNTHETIC")


def resample(point: Path, sampler: str, steps: str) -> None:
    pipeline = VolumePipeline.from_pretrained(point / "model")
    write_samples(pipeline, point / f"samples-{sampler}-{steps}", int(steps), sampler=sampler)


def train(
    config: Config, folder: Path, marks: Sequence[float], monai: bool = False, head_start: float = 0
) -> None:
    """Times are one thread's CPU seconds: wall time on an idle core, whatever runs beside it.

    `head_start` is the time that an autoencoder has already taken.
    """
    torch.set_num_threads(1)
    heartbeat, placement = Heartbeat(), Placement()
    cohort = new_cohort(config, survey_data(config, heartbeat))
    space = build.space(config)
    model = _with_monai_inside(config) if monai else build.network(config, None, space)
    spent = head_start
    if isinstance(space, LatentSpace):
        began = time.thread_time()
        space, cohort = cache_latents(space, cohort, Group(placement, 0), heartbeat)
        spent += time.thread_time() - began
    state = build.train_state(config, model, cohort, space, "fp32", Accelerator(cpu=True))
    rate = build.learning_rate(config.train, state.progress, len(cohort.training), 1)
    take_step = Stepper(state, build.step_settings(config, rate, "fp32"), placement, heartbeat)
    stream = build.stream(config, cohort, space)
    batches = (stream[each] for each in rank_positions(0, config.train.batch_size, placement))
    for mark in marks:
        while spent < mark:
            began = time.thread_time()
            take_step(batches, lambda: 0)
            spent += time.thread_time() - began
        point = folder / f"{mark:g}"
        point.mkdir(parents=True, exist_ok=True)
        if config.trains_autoencoder:
            state.average.save_pretrained(point)
            continue
        write_samples(state.average, point / "samples", min(config.diffusion.sampling_steps, 50))
        if not monai:
            state.average.save_pretrained(point / "model")
        (point / "point.json").write_text(json.dumps({"steps": state.progress.step}))
