"""A network that knows the answer must give no error anywhere, for any condition and target."""

import pytest
import torch

from unet3d import Batch, IntensityScale, NetworkOutput, Vocabulary
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.process import Objective
from unet3d.diffusion.samplers import Sampler
from unet3d.diffusion.sampling import reverse_process
from unet3d.diffusion.schedules import TARGETS, make_scheduler
from unet3d.diffusion.spaces import make_space
from unet3d.evaluation.metrics.denoising import TRAINING, VALIDATION, ErrorMeter, measure_denoising

SHAPE, WINDOW = (6, 4, 4), (-1000, 1000)
VOCABULARY = Vocabulary({"background": 0, "organ": 1}, classes=["a", "b"])
CONDITIONS = {
    **{name: {"name": name} for name in ("none", "mask", "joint", "class", "inpaint")},
    "label head": {"name": "joint", "label_head": True},
    "image": {"_target_": "unet3d.ByImage", "with_mask": True},
    "thick slices": {"_target_": "unet3d.ThickSlices", "thickness": 2},
    "noisy scan": {"_target_": "unet3d.NoisyScan"},
}


def example():
    generator = torch.Generator().manual_seed(0)
    voxels, source = torch.rand(2, 1, 1, *SHAPE, generator=generator) - 0.5
    images = {"mask": (voxels > 0).to(torch.uint8), "source": source}
    return Batch(voxels, ("scan",), (0,), images, {"class": torch.tensor([1])})


class Oracle:
    """It works the noise out from its input, and returns the exact target.

    It sees the condition's inputs as `encode` does, since a first guess is made from them.
    """

    def __init__(self, denoiser, batch):
        self.denoiser, self.batch, encode = denoiser, batch, denoiser.conditioner.encode

        def noting(inputs, space):
            self.inputs = inputs
            return encode(inputs, space)

        denoiser.conditioner.encode = noting

    def __call__(self, sample, timesteps, vector):
        denoiser, space = self.denoiser, self.denoiser.space
        x_0, residual = (
            denoiser.clean(self.batch),
            denoiser.conditioner.residual(self.inputs, space),
        )
        if residual.guess is not None:
            x_0 = residual.gain * (x_0 - residual.guess)
        process = denoiser.objective.process(timesteps, sample.device)
        x_t = sample[:, : x_0.shape[1]] / process.input_scale
        outputs = [process.target(x_0, (x_t - process.alpha * x_0) / process.sigma)]
        if denoiser.auxiliary_channels:
            mask = self.batch.images["mask"].float()
            outputs.append(space.fold(50 * torch.cat([1 - mask, mask], dim=1)))
        return NetworkOutput(torch.cat(outputs, dim=1))


@pytest.fixture(params=["voxel", "wavelet"])
def space(request):
    return make_space({"name": request.param})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("condition", CONDITIONS)
def test_an_oracle_has_no_loss_and_no_error_and_samples_the_volume(condition, target, space):
    scheduler = make_scheduler(1000, "straight" if target == "flow" else "linear", target)
    conditioner = make_conditioner(CONDITIONS[condition], VOCABULARY, WINDOW)
    vector = len(conditioner.channel_names(space).vector)
    denoiser = Denoiser(
        space, Objective(scheduler), conditioner, vector_length=vector and vector + 3
    )
    batch, generators = example(), [torch.Generator().manual_seed(1)]
    oracle = Oracle(denoiser, batch)

    for quantile in (0.1, 0.5, 0.9):
        noised = denoiser.add_noise(batch, generators, torch.tensor([quantile]))
        terms = denoiser.loss(denoiser.predict(oracle, noised), noised)
        assert sum(terms.values()).item() == pytest.approx(0, abs=1e-6)

    inputs = conditioner.draw_for_sampling(batch, generators)
    noise = torch.randn(1, *denoiser.latent_shape(SHAPE), generator=generators[0])
    network, sampler = GuidedNetwork(denoiser, oracle), Sampler("ddim", scheduler, 4)
    clean = reverse_process(network, sampler, noise, inputs, generators)
    voxels = conditioner.finish(denoiser.decode(clean, SHAPE), inputs)
    torch.testing.assert_close(voxels, batch.voxels, atol=1e-3, rtol=0)
    if conditioner.gives_labels:
        labels = conditioner.label_map(denoiser.split(clean)[1], inputs, space, SHAPE)
        assert (labels == batch.images["mask"]).all()

    scale, sides = IntensityScale(WINDOW), {TRAINING: [batch], VALIDATION: []}
    curves = measure_denoising(denoiser, scale, oracle, None, sides, torch.device("cpu")).curves
    assert max(curves[TRAINING]) < 0.5  # HU
    meter = ErrorMeter(denoiser, scale)
    meter.calibrate(batch)
    assert meter(oracle, batch) < 0.5
