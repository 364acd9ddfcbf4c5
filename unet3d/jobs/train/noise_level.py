"""Choose how much noise a stage adds to the coarser model's samples, by trying a few levels."""

from dataclasses import replace

import numpy as np
import torch

from unet3d.data.cohort.cases import Cohort
from unet3d.data.stream.examples import plain_batch
from unet3d.evaluation.metrics.descriptors import describe, stack, with_mean_texture
from unet3d.evaluation.metrics.fidelity import FEWEST_SCANS
from unet3d.evaluation.metrics.score import scores
from unet3d.evaluation.scans import evenly
from unet3d.pipeline.cascade import CascadePipeline
from unet3d.pipeline.inputs.frame import Frame
from unet3d.pipeline.inputs.placing import PlacedInputs
from unet3d.runtime.console import no_progress, progress_bar
from unet3d.runtime.devices import autocast
from unet3d.structs import COARSE, COARSE_NOISE, MASK

LEVELS = (0.0, 0.05, 0.1)
SAMPLES = 6
CROP = (16, 24, 24)  # In coarse voxels. The trial's cost then does not grow with the volume.
_MOST_REAL = 48


def _middle(pipeline: CascadePipeline) -> tuple[list[slice], list[slice]]:
    """Return the same central part of the coarse grid and of the fine one."""
    coarse, fine = [], []
    for size, side, n in zip(
        pipeline.coarse.geometry.shape, CROP, pipeline.stage.factors, strict=True
    ):
        start = max(size - side, 0) // 2
        stop = min(start + side, size)
        coarse.append(slice(start, stop))
        fine.append(slice(n * start, n * stop))
    return coarse, fine


def _cropped(pipeline: CascadePipeline, placed: PlacedInputs, level: float) -> PlacedInputs:
    coarse, fine = _middle(pipeline)
    tensors = dict(placed.tensors)
    tensors[COARSE], tensors[COARSE_NOISE] = tensors[COARSE][:, :, *coarse], torch.tensor([level])
    corners = torch.tensor([[span.start for span in fine], [span.stop for span in fine]])
    tensors["box"] = (2 * corners / torch.tensor(pipeline.geometry.shape) - 1)[None]
    if MASK in tensors:
        tensors[MASK] = tensors[MASK][:, :, *fine]
    depth, height, width = (span.stop - span.start for span in fine)
    settings = replace(pipeline.preprocessing, shape=(depth, height, width))
    return replace(placed, frame=Frame(settings, pipeline.geometry), tensors=tensors)


def choose_noise_level(
    pipeline: CascadePipeline, cohort: Cohort, seed: int, precision: str
) -> dict[float, float]:
    """Set the level whose samples lie nearest to the training scans. Return each one's distance.

    With too few scans to measure that, nothing is tried.
    """
    cases = cohort.real_training
    if len(cases) < FEWEST_SCANS:
        return {}
    geometry, fine = pipeline.geometry, _middle(pipeline)[1]

    def described(volumes: list[np.ndarray]) -> dict[str, np.ndarray]:
        rows = (describe(volume[0], geometry) for volume in volumes)
        return with_mean_texture(stack(rows))

    chosen = [cases[at] for at in evenly(len(cases), _MOST_REAL)]
    real = described([pipeline.scale.denormalise(case.load(fine)) for case in chosen])
    settings = pipeline.sampling_settings(seed)
    samples: dict[float, list[np.ndarray]] = {level: [] for level in LEVELS}
    with (
        progress_bar("Choosing the noise level", SAMPLES, "sample") as bar,
        autocast(pipeline.device, precision),
    ):
        for index in range(SAMPLES):
            example = plain_batch(chosen[index % len(chosen)], cohort.vocabulary)
            placed = pipeline.prepare_like(example, settings, index)
            (placed,) = pipeline.with_coarse(settings, [placed], [index], no_progress)
            for level in LEVELS:
                part = _cropped(pipeline, placed, level)
                (sample,) = pipeline.enlarge(seed, [part], [index])
                samples[level].append(sample.voxels)
            bar.update()
    distances = {level: scores(real, described(samples[level]))["distance"] for level in LEVELS}
    pipeline.set_noise_level(min(distances, key=distances.__getitem__))
    return distances
