"""Pass a run's scans through its autoencoder, and measure what is lost."""

import numpy as np
import torch

from unet3d.data.preparation.cache import CachedCase
from unet3d.diffusion.spaces.base import Space
from unet3d.evaluation.metrics.reconstruction import Reconstruction, measure_reconstruction
from unet3d.evaluation.scans import evenly
from unet3d.jobs.trained_run import TrainedRun

_MOST_SCANS = 16


def reconstruction_of(run: TrainedRun, space: Space) -> Reconstruction:
    geometry, cohort, scale = run.real_scans().geometry, run.cohort, run.settings.scale

    def before_and_after(case: CachedCase) -> tuple[np.ndarray, np.ndarray]:
        voxels = case.load()
        latents = space.encode(torch.from_numpy(voxels)[None].to(space.autoencoder.device))
        decoded = space.decode(latents, geometry.shape)[0].cpu().numpy()
        return scale.denormalise(voxels)[0], scale.denormalise(decoded)[0]

    cases = cohort.validation or cohort.real_training
    pairs = (before_and_after(cases[at]) for at in evenly(len(cases), _MOST_SCANS))
    return measure_reconstruction(pairs, "held-out" if cohort.validation else "training", geometry)
