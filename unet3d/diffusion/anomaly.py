"""Where a scan departs from what the model expects.

The scan is noised until a lesion is hidden, and denoised in one step, several times. The mean of
those estimates is what the model expects, and their spread is how sure it is. Healthy edges differ
from the mean too, but there the model is unsure, so the difference is divided by the spread.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from unet3d.diffusion.denoiser import Denoiser, NetworkCall
from unet3d.diffusion.noise import draw_noise
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.structs import Batch, Geometry

_RATIOS = (0.2, 0.34, 0.52, 0.87)  # sigma / alpha, for a lesion that spans `_VALUES` values.
_VALUES = 19
_PAIRS = 4  # Noise is drawn in opposite pairs, so that it cancels in the mean.
_LEAST_SPREAD = 0.02  # In the model's range of -1 to 1.
_SMOOTHING = 0.3  # As a share of the lesion's diameter.
PASSES = 2 * _PAIRS * len(_RATIOS)


def noise_ratios(denoiser: Denoiser, spacing: Sequence[float], size: float) -> list[float]:
    """Return the noise levels, as sigma / alpha, that hide a lesion of `size` mm.

    Noise averages out over a lesion's values, so one that has more of them needs more noise.
    """
    voxels, space = math.pi / 6 * size**3 / math.prod(spacing), denoiser.space
    values = voxels * space.channels / math.prod(space.factors)
    return [ratio * math.sqrt(max(values, 1) / _VALUES) for ratio in _RATIOS]


@torch.no_grad()
def anomaly_map(
    denoiser: Denoiser,
    network: NetworkCall,
    scan: Batch,
    geometry: Geometry,
    size: float,
    generator: torch.Generator,
    on_pass: OnProgress = no_progress,
) -> np.ndarray:
    """Return how far each voxel is from the estimates, in their standard deviations.

    The map is (depth, height, width). `size` is the diameter in mm of the lesions that are sought.
    """
    clean, conditioning = denoiser.clean(scan), denoiser.conditioning(scan.inputs)
    x_0 = conditioning.residual.of(clean)

    def voxels_of(latents: Tensor) -> np.ndarray:
        return denoiser.decode(latents, geometry.shape)[0, 0].float().cpu().numpy()

    # Decoded like the estimates, so that what an autoencoder loses is no finding.
    given, scores = voxels_of(clean), []
    for ratio in noise_ratios(denoiser, geometry.spacing, size):
        timestep, estimates = denoiser.objective.timestep_at(ratio), []
        process = denoiser.objective.process(timestep, clean.device)
        for noise in draw_noise(clean.shape[1:], [generator] * _PAIRS).to(clean.device):
            for x_t in (process.add_noise(x_0, noise), process.add_noise(x_0, -noise)):
                estimates.append(voxels_of(denoiser.denoise(network, x_t, timestep, conditioning)))
                on_pass()
        spread = gaussian_filter(np.std(estimates, axis=0, ddof=1), 0.5) + _LEAST_SPREAD
        scores.append((given - np.mean(estimates, axis=0)) / spread)
    # Signed until the end: a lesion is off one way throughout, while noise and edges cancel.
    widths = _SMOOTHING * size / np.array(geometry.spacing)
    # Zeros beyond the grid, since a mirror would count the noise of the end slices twice.
    smoothed = gaussian_filter(np.mean(scores, axis=0), widths, mode="constant")
    return np.abs(smoothed).astype(np.float32)
