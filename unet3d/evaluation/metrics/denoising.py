"""What is left of the noise, in HU or RU, after one step of denoising.

`ErrorMeter` gives one figure that compares between recipes. `measure_denoising` gives curves over
the timesteps, which show why a model's samples are poor.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from unet3d.data.intensity import IntensityScale, denormalise_tensor
from unet3d.diffusion.conditions.base import Conditioning
from unet3d.diffusion.denoiser import Denoiser, NetworkCall
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.sampling import OverflowCheck
from unet3d.runtime.console import OnProgress, no_progress, progress_bar
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import VALID, Batch

NOISE_LEVELS = (0.025, 0.05, 0.1, 0.2)  # Root mean squares, as shares of the window.
TRAINING, VALIDATION, RAW, LINEAR = "training", "validation", "raw weights", "linear filter"
_TRIED_RATIOS = np.geomspace(0.01, 30, 10)  # sigma / alpha, in the run's space.
_SHARES_OF_THE_SCHEDULE = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85)
_FEWEST_FOR_A_FILTER = 8


def _decoded(denoiser: Denoiser, clean: Tensor, like: Batch) -> Tensor:
    """Return the scan's own channel, as voxels in [-1, 1]."""
    depth, height, width = like.voxels.shape[2:]
    return denoiser.decode(clean, (depth, height, width))[:, :1]


@dataclass
class ErrorMeter:
    """Measures the validation error after one denoising step. Call `calibrate` on a scan first.

    A timestep means other noise under each schedule, scale and space. So a level of noise is set by
    how far it moves the decoded voxels, and the network is given the nearest timestep.
    """

    denoiser: Denoiser
    scale: IntensityScale
    ratios: list[float] = field(default_factory=list)  # sigma / alpha, for each of the levels.

    def _draw(self, batch: Batch) -> tuple[Conditioning, Tensor, Tensor]:
        """Return the conditioning, x_0 and the noise. A scan always gets the same."""
        generators = [torch_generator("validation error", *batch.names)]
        conditioning = self.denoiser.conditioning(self.denoiser.conditioner.draw(batch, generators))
        x_0 = conditioning.residual.of(self.denoiser.clean(batch))
        return conditioning, x_0, draw_noise(x_0.shape[1:], generators).to(x_0.device)

    def _in_units(self, clean: Tensor, batch: Batch) -> Tensor:
        return denormalise_tensor(self.scale, _decoded(self.denoiser, clean, batch))

    @torch.no_grad()
    def calibrate(self, batch: Batch, on_pass: OnProgress = no_progress) -> None:
        conditioning, x_0, noise = self._draw(batch)
        unmoved, moved = self._in_units(conditioning.residual.added(x_0), batch), []
        for ratio in _TRIED_RATIOS.tolist():
            on_pass()
            noised = self._in_units(conditioning.residual.added(x_0 + ratio * noise), batch)
            moved.append(float((noised - unmoved).square().mean().sqrt()) + 1e-9)
        wanted = np.log(np.multiply(NOISE_LEVELS, np.ptp(self.scale.window)))
        found = np.interp(wanted, np.log(np.maximum.accumulate(moved)), np.log(_TRIED_RATIOS))
        self.ratios = np.exp(found).tolist()

    @torch.no_grad()
    def __call__(
        self, network: NetworkCall, batch: Batch, on_pass: OnProgress = no_progress
    ) -> float:
        """Return one scan's mean absolute error, averaged over the levels."""
        conditioning, x_0, noise = self._draw(batch)
        scan, errors = denormalise_tensor(self.scale, batch.voxels), []
        counted = batch.inputs.get(VALID, torch.ones_like(scan)) > 0.5
        for ratio in self.ratios:
            on_pass()
            timestep = self.denoiser.objective.timestep_at(ratio)
            x_t = (x_0 + ratio * noise) / (1 + ratio**2) ** 0.5
            estimate = self.denoiser.denoise(network, x_t, timestep, conditioning)
            error = (self._in_units(estimate, batch) - scan).abs()[counted]
            errors.append(float(error.sum() / max(len(error), 1)))
        return float(np.mean(errors))


@dataclass(frozen=True)
class Denoising:
    """Each curve holds a root-mean-square error, in the scans' unit, for each of `timesteps`.

    Raw weights and the linear filter are measured on the training scans.
    """

    timesteps: list[int]
    curves: dict[str, list[float]]
    original: np.ndarray  # One scan, which the next two show at each timestep.
    noisy: list[np.ndarray]
    reconstructed: list[np.ndarray]
    by_scan: dict[str, list[list[float]]]  # For each curve and timestep, every scan's own error.


@dataclass(frozen=True)
class _LinearFilter:
    """The Wiener filter that knows only the mean x_0, and each channel's variance about it."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def fit(cls, examples: Iterable[Tensor]) -> "_LinearFilter":
        total = squares = torch.zeros(())
        count = 0
        for x_0 in examples:
            total, squares, count = total + x_0, squares + x_0.square(), count + 1
        variance = (squares - total.square() / count).mean((2, 3, 4), keepdim=True) / (count - 1)
        return cls(total / count, variance.clamp(min=0))

    def estimate(self, x_t: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        gain = alpha * self.variance / (alpha**2 * self.variance + sigma**2)
        return self.mean + gain * (x_t - alpha * self.mean)


def _conditioning_of(denoiser: Denoiser, batch: Batch) -> Conditioning:
    inputs = denoiser.conditioner.draw(batch, [torch_generator("diagnosis", *batch.names)])
    return denoiser.conditioning(inputs)


def _one_step(
    denoiser: Denoiser, model: NetworkCall | _LinearFilter, batch: Batch, timestep: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clean, noisy and estimated volume. They stay encoded, as decoding is costly."""
    clean, conditioning = denoiser.clean(batch), _conditioning_of(denoiser, batch)
    residual, step = conditioning.residual, torch.tensor([timestep])
    noise = draw_noise(clean.shape[1:], [torch_generator("diagnosis", *batch.names, timestep)])
    process = denoiser.objective.process(step, clean.device)
    x_t = process.add_noise(residual.of(clean), noise.to(clean.device))
    if isinstance(model, _LinearFilter):
        estimate = residual.added(model.estimate(x_t, process.alpha, process.sigma))
    else:
        prediction, overflows = denoiser.call(model, x_t, step, conditioning), OverflowCheck()
        overflows.note(prediction, step)
        overflows.require_finite()
        estimate = denoiser.estimate(prediction, x_t, step, conditioning)
    return clean, residual.added(x_t), estimate


@torch.no_grad()
def measure_denoising(
    denoiser: Denoiser,
    scale: IntensityScale,
    network: NetworkCall,
    raw: NetworkCall | None,
    batches: Mapping[str, Sequence[Batch]],
    device: torch.device,
) -> Denoising:
    """Measure the error of one denoising step at several timesteps.

    `batches` holds single training and validation scans. `raw` has the unaveraged weights.
    """
    training = batches[TRAINING]
    timesteps = [int(share * denoiser.objective.length) for share in _SHARES_OF_THE_SCHEDULE]

    def x_0_of(batch: Batch) -> Tensor:
        return _conditioning_of(denoiser, batch).residual.of(denoiser.clean(batch))

    def in_units(clean: Tensor) -> np.ndarray:
        voxels = _decoded(denoiser, clean, training[0]).clamp(-1, 1)
        return scale.denormalise(voxels[0].cpu().numpy())[0]

    trials: dict[str, tuple[NetworkCall | _LinearFilter, Sequence[Batch]]] = {
        side: (network, scans) for side, scans in batches.items() if scans
    }
    if raw is not None:
        trials[RAW] = (raw, training)
    if len(training) >= _FEWEST_FOR_A_FILTER:
        trials[LINEAR] = (_LinearFilter.fit(x_0_of(b.to(device)) for b in training), training)

    curves: dict[str, list[float]] = {name: [] for name in trials}
    by_scan: dict[str, list[list[float]]] = {name: [] for name in trials}
    with progress_bar("Denoising", len(timesteps) * len(trials), "timestep") as bar:
        for name, (model, scans) in trials.items():
            for timestep in timesteps:
                squares = []
                for batch in scans:
                    clean, _, estimate = _one_step(denoiser, model, batch.to(device), timestep)
                    error = in_units(estimate) - in_units(clean).astype(float)
                    squares.append(np.square(error).mean())
                curves[name].append(float(np.sqrt(np.mean(squares))))
                by_scan[name].append(np.sqrt(squares).tolist())
                bar.update()

    shown = (batches[VALIDATION] or training)[0].to(device)
    noisy, reconstructed = [], []
    for timestep in timesteps:
        original, noised, estimate = _one_step(denoiser, network, shown, timestep)
        noisy.append(in_units(noised))
        reconstructed.append(in_units(estimate))
    return Denoising(timesteps, curves, in_units(original), noisy, reconstructed, by_scan)
