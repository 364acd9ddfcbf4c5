"""The pipeline as users of diffusers expect it, and as programs for release 0.1 call it."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DiffusionPipeline,
    DPMSolverMultistepScheduler,
    EulerDiscreteScheduler,
)

import unet3d
from tests.sampling.test_generation import guided
from unet3d import Batch, InputError, VolumePipeline
from unet3d.diffusion.schedules import make_scheduler

SDE = {"algorithm_type": "sde-dpmsolver++"}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def voxels(samples):
    return np.stack([sample.voxels for sample in samples])


def test_diffusers_arguments_work(smoke_run):
    pipeline, steps = VolumePipeline.from_pretrained(str(smoke_run)), []
    first = pipeline(
        batch_size=2, num_inference_steps=3, generator=seeded(1), on_step=lambda: steps.append(1)
    )
    assert (voxels(first).shape, len(steps)) == ((2, 1, 6, 12, 16), 3)
    assert (first[0].voxels != first[1].voxels).any()
    np.testing.assert_array_equal(
        voxels(pipeline(np.int64(2), steps=3, generator=seeded(1))), voxels(first)
    )
    assert (voxels(pipeline(2, steps=3, generator=seeded(2))) != voxels(first)).any()
    pair, (alone,) = pipeline(generator=[seeded(1), seeded(2)]), pipeline(generator=seeded(2))
    np.testing.assert_allclose(pair[1].voxels, alone.voxels, atol=1)
    for wrong, words in [
        ({"seed": 1, "generator": seeded(1)}, "both given"),
        ({"batch_size": 3, "generator": [seeded(1)]}, "one for each of the 3"),
        ({"generator": 0}, "torch.Generator"),
        ({"indices": "a prompt"}, "whole number"),
        ({"batch_size": -1}, "whole number"),
        ({"num_inference_steps": 2.5}, "whole number"),
    ]:
        with pytest.raises(InputError, match=words):
            pipeline(**wrong)


@pytest.mark.parametrize(
    "recipe", [("cosine", "v", False, 3), ("straight", "flow"), ("linear", "v", True)]
)
def test_a_replaced_scheduler_is_the_sampler_and_is_saved(smoke_run, tmp_path, recipe):
    unet = VolumePipeline.from_pretrained(smoke_run).unet
    usual, pipeline = (
        VolumePipeline(unet, make_scheduler(1000, *recipe), sampler="dpm++", sampling_steps=4)
        for _ in range(2)
    )
    for sampler, kind, options in [
        ("ddim", DDIMScheduler, {}),
        ("dpm++sde", DPMSolverMultistepScheduler, SDE),
        ("ddpm", DDPMScheduler, {}),
    ]:
        pipeline.scheduler = kind.from_config(pipeline.scheduler.config, **options)
        pipeline.save_pretrained(tmp_path / sampler)
        expected = voxels(usual(sampler=sampler))
        assert (expected != voxels(usual())).any()
        for each in (pipeline, VolumePipeline.from_pretrained(tmp_path / sampler)):
            np.testing.assert_array_equal(voxels(each()), expected)


def test_a_scheduler_that_would_give_other_samples_is_refused(smoke_run):
    pipeline = VolumePipeline.from_pretrained(smoke_run)
    config = pipeline.scheduler.config
    for scheduler, words in [
        (DDIMScheduler(beta_end=0.012), "another noise schedule"),
        (DDIMScheduler(500), "another noise schedule"),
        (DDIMScheduler(prediction_type="v_prediction"), "prediction_type"),
        (EulerDiscreteScheduler.from_config(config), "Cannot sample with this EulerDiscrete"),
        (DPMSolverMultistepScheduler.from_config(config, solver_order=3), "solver_order=3"),
    ]:
        with pytest.raises(InputError, match=words):
            pipeline.scheduler = scheduler
        with pytest.raises(InputError, match=words):
            VolumePipeline.from_pretrained(smoke_run, scheduler=scheduler)
    assert (pipeline.scheduler.config, pipeline.config["sampler"]) == (config, "ddpm")


def test_a_chosen_sampler_outlasts_a_scheduler_that_changes_nothing(smoke_run):
    pipeline = VolumePipeline.from_pretrained(smoke_run, scheduler=DDPMScheduler(), sampler="ddim")
    pipeline.scheduler = pipeline.scheduler
    assert pipeline.config["sampler"] == "ddim"


def test_a_compiled_network_is_the_one_that_samples(smoke_run):
    pipeline, calls = VolumePipeline.from_pretrained(smoke_run), []
    with torch.compiler.set_stance("force_eager"):
        pipeline.unet = torch.compile(pipeline.unet)
        pipeline.unet.register_forward_hook(lambda *_: calls.append(1))
        pipeline(steps=2)
    assert len(calls) == 2


def test_a_hub_name_is_loaded_through_the_hubs_cache(smoke_run, tmp_path):
    repository, commit = tmp_path / "models--lab--pelvis", "0" * 40
    shutil.copytree(smoke_run / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    loaded = VolumePipeline.from_pretrained("lab/pelvis", **offline)
    np.testing.assert_array_equal(
        voxels(loaded()), voxels(VolumePipeline.from_pretrained(smoke_run)())
    )
    with pytest.raises(InputError, match="neither a folder nor a model"):
        VolumePipeline.from_pretrained("lab/knee", **offline)


def test_diffusers_own_loader_cannot_load_it_as_the_docs_say(smoke_run):
    with pytest.raises(AttributeError, match="VolumePipeline"):
        DiffusionPipeline.from_pretrained(smoke_run / "model")


def test_a_sample_saves_itself_marked_and_replaces_nothing(smoke_run, tmp_path):
    (sample,) = VolumePipeline.from_pretrained(smoke_run)([3], seed=5)
    sample.save(path := tmp_path / "new" / "sample.nii.gz")
    image = nib.load(path)
    np.testing.assert_array_equal(image.get_fdata().T, sample.voxels[0])
    np.testing.assert_allclose(image.affine, sample.affine, atol=1e-4)
    assert image.header["descrip"].item().startswith(b"SYNTHETIC unet3d seed=5 index=3")
    for paths, words in [
        ([path], "overwrite=True"),
        ([tmp_path / "a.png"], "does not end in .nii"),
        ([tmp_path / "a.nii", tmp_path / "b.nii"], "has no labels"),
    ]:
        with pytest.raises(InputError, match=words):
            sample.save(*paths)
    assert list(tmp_path.rglob("*.*")) == [path]


def test_the_loss_takes_a_batch_and_levels_by_position_or_by_name():
    pipeline, volumes, condition = guided(), torch.rand(1, 1, 4, 4, 4), {"class": torch.tensor([1])}
    pipeline.unet.eval()
    losses = {
        pipeline.loss(batch, [seeded(0)], levels=torch.tensor([0.5]), network=pipeline.unet).item()
        for batch in (
            Batch(volumes, ("a",), (0,), {}, condition),
            Batch(volumes, ("a",), (0,), metadata=condition),
        )
    }
    assert len(losses) == 1


def test_every_public_name_exists():
    assert [getattr(unet3d, name).__name__ for name in unet3d.__all__] == unet3d.__all__
