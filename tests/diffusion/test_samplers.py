import pytest
import torch

from unet3d.diffusion.ddpm import TARGETS, GaussianDiffusion, make_scheduler
from unet3d.diffusion.samplers import SAMPLERS, denoise, make_sampler


def generators(count):
    return [torch.Generator().manual_seed(index) for index in range(count)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_perfect_prediction_gives_back_the_clean_volume(target):
    diffusion = GaussianDiffusion(make_scheduler(1000, "linear", target))
    clean = torch.rand(4, 1, 3, 4, 5)
    noisy, timesteps, expected = diffusion.corrupt(clean, generators(4))
    estimate = diffusion.clean_estimate(expected, noisy, timesteps)
    torch.testing.assert_close(estimate, clean, atol=1e-4, rtol=0)


def test_the_classic_recipe_is_diffusers_own():
    scheduler, clean = make_scheduler(1000, "linear", "noise"), torch.rand(4, 1, 3, 4, 5)
    noisy, timesteps, noise = GaussianDiffusion(scheduler).corrupt(clean, generators(4))
    torch.testing.assert_close(noisy, scheduler.add_noise(clean, noise, timesteps))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_exact_denoiser_recovers_a_gaussian(name, schedule):
    trained, mean, deviation = make_scheduler(1000, schedule, "noise"), 0.3, 0.5

    def exact(noisy, timestep):
        power = trained.alphas_cumprod[timestep]
        gain = power.sqrt() * deviation**2 / (power * deviation**2 + 1 - power)
        return mean + gain * (noisy - power.sqrt() * mean)

    noise = torch.randn(1, 1, 20, 30, 30, generator=torch.Generator().manual_seed(9))
    sample = denoise(make_sampler(name, trained, 250), exact, noise, generators(1))
    assert sample.mean().item() == pytest.approx(mean, abs=0.015)
    assert sample.std().item() == pytest.approx(deviation, abs=0.02)


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_step_count_gives_that_many_falling_timesteps(name):
    trained = make_scheduler(1000, "linear", "noise")
    for steps in [*range(1, 130), 999, 1000]:
        timesteps = make_sampler(name, trained, steps).timesteps
        assert (len(timesteps), timesteps[0]) == (steps, 999)
        assert (timesteps.diff() < 0).all()
        assert timesteps[-1] >= 0
