"""From a run, or from folders of scans, to what `unet3d evaluate` measures."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config
from unet3d.config.schema import DataConfig
from unet3d.data.cohort import Cohort
from unet3d.data.formats import read_volume
from unet3d.data.grid import normalise, to_hounsfield, to_ras
from unet3d.data.layouts import list_cohort
from unet3d.data.preprocess import preprocess
from unet3d.data.stream import plain_batch
from unet3d.data.survey import survey
from unet3d.errors import InputError, bullet_list
from unet3d.evaluation.denoising import TRAINING, VALIDATION, measure_denoising
from unet3d.evaluation.report import Study
from unet3d.evaluation.scans import RealScans, Scan, evenly
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.devices import autocast
from unet3d.startup.finished import FinishedRun
from unet3d.structs import Case, Geometry, Window

_DIAGNOSED = 16


def _list_samples(folder: Path, data: DataConfig) -> list[Case]:
    listing = list_cohort(folder, volume_cache(data))
    if errors := [str(finding) for finding in listing.findings if finding.fatal]:
        raise InputError(f"--synthetic: {folder} has problems:\n{bullet_list(errors)}")
    return listing.cases


def _read_sample(case: Case, data: DataConfig, geometry: Geometry) -> np.ndarray:
    """On the grid as it is, or else prepared like a real scan. Noise is let through."""
    voxels = to_ras(read_volume(case.image, case.slices)).voxels
    if voxels.shape[1:] == geometry.shape and np.isfinite(voxels).all():
        voxels = normalise(voxels.astype(np.float32), geometry.window)
    else:
        settings = replace(preprocessing(data), hu_slope=1, hu_intercept=0, check_hu=False)
        voxels = preprocess(case, settings).image.voxels
    return to_hounsfield(voxels, geometry).voxels[0]


def _samples_in(folder: Path, data: DataConfig, geometry: Geometry) -> list[Scan]:
    cases = _list_samples(folder, data)
    return [Scan(case.name, partial(_read_sample, case, data, geometry)) for case in cases]


def _real_in(folder: Path, data: DataConfig, prefix: str = "") -> tuple[list[Scan], Geometry]:
    settings = preprocessing(data)
    found = survey(folder, settings, volume_cache(data))
    for finding in found.errors:
        say(f"Skipped: {finding}")
    if not found.cached:
        raise InputError(f"{folder} holds no usable scan. See `unet3d audit`.")
    cases, groups = list(found.cached.values()), found.group_names()
    geometry = Cohort(cases, ()).geometry(settings)
    return [Scan.cached(case, geometry, prefix + groups[case.name]) for case in cases], geometry


def study_of_folders(real: Path, held_out: Path | None, synthetic: Path, window: Window) -> Study:
    """Real scans are resized whole to the first sample's shape."""
    data = replace(load_config().data, window=list(window))
    first = _list_samples(synthetic, data)[0]
    data.shape = list(to_ras(read_volume(first.image, first.slices)).voxels.shape[1:])
    training, geometry = _real_in(real, data)
    unseen = _real_in(held_out, data, "held out: ")[0] if held_out else []
    scans = RealScans(geometry, training, unseen)
    return Study(str(synthetic), scans, _samples_in(synthetic, data, geometry))


def study_of_run(
    run: FinishedRun,
    synthetic: Path | None,
    count: int,
    seed: int,
    steps: int | None,
    device: torch.device,
    precision: str,
) -> Study:
    """Without a folder of samples, `count` are generated."""
    pipeline, real, data = run.pipeline().to(device), run.real_scans(), run.config.data
    samples = _samples_in(synthetic, data, real.geometry) if synthetic else []
    with autocast(device, precision):
        with progress_bar("Sampling", count, "volume", show=not synthetic) as bar:
            for index in range(0 if synthetic else count):
                (volume,) = pipeline.sample([index], seed=seed, steps=steps)
                samples.append(Scan.held(f"sample_{seed}_{index:04d}", volume.voxels[0]))
                bar.update()
        batches = {
            side: [plain_batch(cases[at]).to(device) for at in evenly(len(cases), _DIAGNOSED)]
            for side, cases in {
                TRAINING: run.cohort.training,
                VALIDATION: run.cohort.validation,
            }.items()
        }
        denoising = measure_denoising(pipeline, run.raw_network(pipeline.unet), batches)
    return Study(str(synthetic or run.path), real, samples, data.augment.zoom_range, denoising)
