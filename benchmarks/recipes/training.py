"""Train one recipe with the product's own step, and keep samples at fixed times."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator

from unet3d import VolumePipeline
from unet3d.config import build
from unet3d.config.schema import Config
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.stream.examples import rank_positions
from unet3d.jobs.cohort import new_cohort, survey_data
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.training.step import train_step

SAMPLES = 32


def write_samples(pipeline: VolumePipeline, folder: Path, steps: int, **options: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, volume in enumerate(pipeline.sample(SAMPLES, steps=steps, **options)):
        write_nifti(folder / f"{index:02d}.nii.gz", volume, "SYNTHETIC")


def resample(point: Path, sampler: str, steps: str) -> None:
    pipeline = VolumePipeline.from_pretrained(point / "model", trust_remote_code=True)
    write_samples(pipeline, point / f"samples-{sampler}-{steps}", int(steps), sampler=sampler)


def train(config: Config, folder: Path, marks: Sequence[float], head_start: float = 0) -> None:
    """Times are one thread's CPU seconds: wall time on an idle core, whatever runs beside it.

    `head_start` is the time that an autoencoder has already taken.
    """
    torch.set_num_threads(1)
    heartbeat, placement = Heartbeat(), Placement()
    cohort = new_cohort(config, survey_data(config, heartbeat))
    blueprint, began = build.blueprint(config, cohort), time.thread_time()
    blueprint = blueprint.fit(folder, torch.device("cpu"), Group(placement, 0), heartbeat)
    spent = head_start + time.thread_time() - began
    state = build.train_state(blueprint, blueprint.network(), "fp32", Accelerator(cpu=True))
    rate = build.learning_rate(config.train, state.progress, len(cohort.training), 1)
    settings = build.step_settings(config, rate, "fp32", placement, heartbeat)
    stream = build.stream(blueprint)
    batches = (stream[each] for each in rank_positions(0, config.train.batch_size, placement))
    for mark in marks:
        while spent < mark:
            began = time.thread_time()
            train_step(state, batches, settings)
            spent += time.thread_time() - began
        point = folder / f"{mark:g}"
        point.mkdir(parents=True, exist_ok=True)
        if config.trains_autoencoder:
            state.export.save_pretrained(point)
            continue
        write_samples(state.export, point / "samples", min(config.diffusion.sampling_steps, 50))
        state.export.save_pretrained(point / "model")
        (point / "point.json").write_text(json.dumps({"steps": state.progress.step}))
