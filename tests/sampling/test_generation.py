"""The sampling loop's cost: its passes, and its waits for the device."""

import pytest
import torch
from diffusers import DDPMScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from unet3d import UNet3DModel, VolumePipeline
from unet3d.diffusion.samplers import SAMPLERS
from unet3d.diffusion.sampling import OverflowCheck
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.runtime.errors import DivergenceError

CLASS = {"class": torch.tensor([1])}


def guided(patch=None):
    torch.manual_seed(0)
    unet = UNet3DModel(
        *(4, 4, 4 if patch else 1, 1, 1, (4,), ["DownBlock3D"], ["UpBlock3D"], 2), label_channels=5
    )
    condition = {"name": "class", "drop_probability": 0.1, "guidance": 3}
    known = {"classes": ["arterial", "venous"]}
    return VolumePipeline(unet, DDPMScheduler(), condition=condition, vocabulary=known, patch=patch)


def test_guidance_takes_one_pass_a_step_unless_that_runs_out_of_memory():
    pipeline, batches, most = guided(), [], 2

    def note(_module, arguments):
        batches.append(len(arguments[0]))
        if batches[-1] > most:
            raise torch.OutOfMemoryError

    pipeline.unet.register_forward_pre_hook(note)
    (together,) = pipeline.sample(steps=3, category="venous")
    most = 1
    (apart,) = pipeline.sample(steps=3, category="venous")
    assert batches == [2, 2, 2] + [2] + [1] * 6
    assert abs(together.voxels - apart.voxels).max() <= 1


class Waits(TorchDispatchMode):
    """A blocking copy to the device waits for it. Reading from a meta tensor raises an error."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.count += not kwargs.get("non_blocking")
        return result


@pytest.mark.parametrize(
    ("sampler", "patch"), [*((s, None) for s in SAMPLERS), ("ddpm", [4, 4, 3])]
)
def test_no_step_waits_for_the_device(monkeypatch, sampler, patch):
    monkeypatch.setattr(OverflowCheck, "require_finite", lambda self: None)
    monkeypatch.setattr(VolumePipeline, "_decode_samples", lambda self, clean, *_: [(clean, None)])
    pipeline, counts = guided(patch).to("meta"), []
    placed = PlacedInputs.on_own_grid(pipeline.geometry, CLASS)
    for steps in (1, 1, 3):
        settings = pipeline.sampling_settings(0, steps, sampler)
        with Waits() as waits:
            assert pipeline.generate(settings, [placed], [0])[0].voxels.is_meta
        counts.append(waits.count)
    assert counts[2] == counts[1]


def test_an_overflow_is_reported_at_the_end_with_its_first_timestep(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # As on a card.
    check = OverflowCheck()
    for timestep, value in ((900, 1.0), (500, float("inf")), (100, float("nan")), (0, 1.0)):
        check.note(torch.tensor([value]), torch.tensor(timestep))
    with pytest.raises(DivergenceError, match="timestep 500"):
        check.require_finite()


def test_the_ancestral_step_is_diffusers_own():
    ours = SAMPLERS["ddpm"](20, prediction_type="sample")
    theirs = DDPMScheduler(20, prediction_type="sample", clip_sample=False)
    clean, noisy = torch.randn(2, 1, 1, 2, 3, 4)
    for timestep in ours.timesteps[:-1]:
        noise = torch.randn(noisy.shape, generator=torch.Generator().manual_seed(1))
        expected = theirs.step(clean, timestep, noisy, torch.Generator().manual_seed(1))
        assert torch.equal(
            ours.step(clean, timestep, noisy, noise).prev_sample, expected.prev_sample
        )
