import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from unet3d import Space
from unet3d.config import build
from unet3d.config.load import load_config
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.process import Objective
from unet3d.diffusion.samplers import SAMPLERS, Sampler, choose_timesteps
from unet3d.diffusion.sampling import reverse_process
from unet3d.diffusion.schedules import TARGETS, make_scheduler

MEAN, DEVIATION = 0.3, 0.15
SCHEDULES = {
    "linear": {"schedule": "linear"},
    "cosine": {"schedule": "cosine"},
    "shifted": {"schedule": "cosine", "shift": 4},
    "zero-snr": {"schedule": "linear", "zero_terminal_snr": True},
    "straight": {"schedule": "straight"},
}
USABLE = [
    (target, schedule)
    for target in TARGETS
    for schedule in SCHEDULES
    if target != "noise" or schedule not in ("zero-snr", "straight")
]


def exact_network(trained, target):
    """Each target's conditional mean for Gaussian voxels, derived apart from the product."""

    def network(inputs, timestep, labels):
        power = trained.alphas_cumprod[timestep].double()
        signal, sigma = power.sqrt(), (1 - power).sqrt()
        if target == "flow":
            signal, sigma = signal / (signal + sigma), sigma / (signal + sigma)
        surprise = (inputs - signal * MEAN) / (signal**2 * DEVIATION**2 + sigma**2)
        clean, noise = MEAN + signal * DEVIATION**2 * surprise, sigma * surprise
        v = signal * noise - sigma * clean
        outputs = {"noise": noise, "clean": clean, "v": v, "flow": noise - clean}
        return SimpleNamespace(sample=outputs[target])

    return network


@pytest.mark.parametrize(("target", "schedule"), USABLE)
def test_every_sampler_recovers_a_gaussian_from_the_exact_denoiser(target, schedule):
    trained = make_scheduler(1000, target=target, **SCHEDULES[schedule])
    denoiser = Denoiser(Space(), Objective(trained), Conditioner())
    network, generator = exact_network(trained, target), torch.Generator().manual_seed(9)
    for name in SAMPLERS:
        sampler, noise = (
            Sampler(name, trained, 120),
            torch.randn(1, 1, 10, 20, 20, generator=generator),
        )
        sample = reverse_process(GuidedNetwork(denoiser, network), sampler, noise, {}, [generator])
        assert sample.mean().item() == pytest.approx(MEAN, abs=0.01), name
        assert sample.std().item() == pytest.approx(DEVIATION, rel=0.08), name


class Unclipped(Space):
    def clip(self, encoded):
        return encoded


def halving(sampler, trained, generator, seen):
    """Sample with a network that takes half of its input for the clean volume."""

    def network(noisy, timestep, vector):
        seen.append(int(timestep))
        return SimpleNamespace(sample=noisy / 2)

    denoiser = Denoiser(Unclipped(), Objective(trained), Conditioner())
    return reverse_process(
        GuidedNetwork(denoiser, network), sampler, torch.ones(1, 1, 1, 1, 8), {}, [generator]
    )


def test_every_step_count_gives_that_many_falling_timesteps():
    for steps in range(1, 1001):
        timesteps = choose_timesteps(1000, steps)
        assert (len(timesteps), timesteps[0]) == (steps, 999)
        assert (timesteps.diff() < 0).all()
        assert timesteps[-1] >= 0


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_step_count_visits_each_timestep_once_and_stays_finite(name, schedule):
    trained, generator = (
        make_scheduler(1000, target="clean", **SCHEDULES[schedule]),
        torch.Generator(),
    )
    for steps in (1, 2, 3, 49, 1000):
        seen = []

        sample = halving(Sampler(name, trained, steps), trained, generator, seen)
        assert seen == choose_timesteps(1000, steps).tolist()
        assert sample.isfinite().all()


def test_a_thousand_ddpm_steps_are_diffusers_own():
    trained = make_scheduler(1000, "linear", "clean")
    trained.register_to_config(clip_sample=False)
    expected = torch.ones(1, 1, 1, 1, 8)
    first, second = (torch.Generator().manual_seed(0) for _ in range(2))
    for timestep in trained.timesteps[:-1]:
        expected = trained.step(expected / 2, timestep, expected, generator=[first]).prev_sample
    sample = halving(Sampler("ddpm", trained, 1000), trained, second, [])
    torch.testing.assert_close(sample, expected / 2, atol=2e-3, rtol=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_karras_steps_fall_from_the_last_timestep_and_never_repeat(schedule):
    trained = make_scheduler(1000, target="v", **SCHEDULES[schedule])
    for steps, strength in product((1, 2, 20, 999, 1000), (0.001, 0.3, 1)):
        timesteps, count = (
            Sampler("ddim", trained, steps, strength, "karras").timesteps,
            1000 * strength,
        )
        assert (timesteps[0], len(timesteps)) == (count - 1, min(steps, count))
        assert (timesteps.diff() < 0).all()
        assert timesteps[-1] >= 0


def test_karras_steps_keep_more_of_a_wide_spread_such_as_that_of_body_size():
    trained = make_scheduler(1000, "cosine", "v")

    def kept(placement, deviation=10):
        """Of one Gaussian direction in a volume, which sums many voxels."""
        sampler, noisy = Sampler("dpm++", trained, 20, 1, placement), torch.ones(1, 1, 1, 1, 1)
        for index, power in enumerate(trained.alphas_cumprod[sampler.timesteps]):
            clean = noisy * power.sqrt() * deviation**2 / (power * deviation**2 + 1 - power)
            noisy = sampler.step(index, clean, noisy, [])
        return clean.item() / deviation

    assert kept("quadratic") < 0.7
    assert kept("karras") == pytest.approx(1, abs=0.08)


def drift_in_hu(*overrides):
    """The error in the volumes' mean, which is -500 ± 50 HU, under an exact denoiser.

    The mean is one coordinate of the volume, scaled by the root of the voxel count.
    """
    config = load_config(["experiment=prostate", *overrides])
    trained, root = build.blueprint(config).scheduler(), math.prod(config.data.shape) ** 0.5
    mean, variance = -0.5 * root, (0.05 * root) ** 2
    sampler = Sampler(config.diffusion.sampler, trained, config.diffusion.sampling_steps)
    generators = [torch.Generator().manual_seed(0)]
    x_t = torch.randn(1, 2000, generator=generators[0])
    for index, timestep in enumerate(sampler.timesteps):
        power = trained.alphas_cumprod[timestep]
        gain = power.sqrt() * variance / (power * variance + 1 - power)
        clean = mean + gain * (x_t - power.sqrt() * mean)
        if index + 1 < len(sampler.timesteps):
            x_t = sampler.step(index, clean, x_t, generators)
    return 1000 * (clean.mean().item() - mean) / root


def test_the_classic_recipe_does_not_drift_at_full_size():
    assert abs(drift_in_hu()) < 5
    assert drift_in_hu("diffusion.shift=1") > 50
