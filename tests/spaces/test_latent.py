import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.forked import command, train
from tests.support.runs import checkpoints, differences
from unet3d import VolumePipeline
from unet3d.checks.planner.counting import peak_of
from unet3d.diffusion.spaces.latent import LatentSpace
from unet3d.evaluation.metrics.reconstruction import measure_reconstruction
from unet3d.kinds.autoencoder.task import Autoencoding
from unet3d.models.autoencoder import Autoencoder3D, MonaiAutoencoder
from unet3d.runtime.errors import InputError
from unet3d.structs import Batch, Geometry
from unet3d.training.autoencoder_loader import open_autoencoder

HU = 1000  # For each unit of a volume, at the default window.
SMALL = ("autoencoder.factors=[1,4,4]", "autoencoder.widths=[4,8]", "autoencoder.patch=[3,8,10]")
MONAI = {
    "spatial_dims": 3,
    "channels": [4, 4],
    "num_res_blocks": 1,
    "attention_levels": [False, False],
    "norm_num_groups": 2,
    "with_encoder_nonlocal_attn": False,
    "with_decoder_nonlocal_attn": False,
}


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data += 0.1 * torch.randn(each.shape, generator=generator)
    return model.requires_grad_(False)


MODELS = {
    "ours": lambda: Autoencoder3D((4, 4, 4), (4, 4)),
    "thin": lambda: Autoencoder3D((1, 4, 2), (4, 4), layers_per_block=2),
    "monai": lambda: MonaiAutoencoder(MONAI),
    "transposed": lambda: MonaiAutoencoder(MONAI | {"use_convtranspose": True}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_tiles_give_what_the_whole_volume_gives(kind):
    model, shape = randomised(MODELS[kind]()), (5, 7, 131)
    tiled, whole = LatentSpace(model, tile=8), LatentSpace(model, tile=1000)
    # Half air and half tissue, so that a tile's own statistics would be far from the volume's.
    voxels = 0.1 * torch.randn(2, 1, *shape) + torch.linspace(-9, 9, shape[2]).clamp(-1, 0.5)
    latents = whole.encode(voxels)
    assert tiled.largest_tile(latents.shape[2:])[2] < latents.shape[4]
    torch.testing.assert_close(tiled.encode(voxels), latents, atol=1e-3, rtol=1e-3)
    error = HU * (tiled.decode(latents, shape) - whole.decode(latents, shape)).abs()
    print(f"{kind}: mean {error.mean():.1e} HU, most {error.max():.1e} HU")
    assert error.shape == voxels.shape
    assert error.max() < 1


@pytest.mark.parametrize("kind", ["ours", "monai"])
def test_decoding_ten_times_the_volume_needs_no_more_beyond_its_input_and_output(kind):
    space = LatentSpace(MODELS[kind]().requires_grad_(False), tile=16)

    def beyond(length, space=space):
        latents = torch.zeros(1, space.channels, 2, 2, length)
        shape = [size * each for size, each in zip(latents.shape[2:], space.factors, strict=True)]
        return peak_of(lambda: space.decode(latents, shape)) - 4 * np.prod(shape) - latents.nbytes

    one, ten = beyond(48), beyond(480)
    print(f"{kind}: {one} bytes, then {ten}")
    assert ten < 1.02 * one
    assert beyond(480, LatentSpace(space.autoencoder, tile=1000)) > 5 * ten


def test_blur_costs_more_than_an_offset_of_the_same_mean_error():
    stripes, task = (
        torch.tensor([0.1, -0.1]).repeat(1, 1, 4, 4, 2),
        Autoencoding((2, 2, 2), 4, 1, 0),
    )
    noised = task.add_noise(Batch(stripes, (), ()), [torch.Generator()])
    blurred, offset = (
        sum(task.loss((rebuilt, noised[1]), noised).values()).item()
        for rebuilt in (stripes * 0, stripes + 0.1)
    )
    assert (offset, blurred) == pytest.approx((0.1, 0.1 + 0.2 / 3))


def test_the_autoencoders_error_is_reported_by_tissue():
    original = np.repeat([-1000, -100, 50, 700], 4).reshape(1, 1, 16).repeat(8, axis=1)
    pair = (original, original + 40 * (original == 50))
    found = measure_reconstruction([pair], "some", Geometry((1, 8, 16), (1, 1, 1), (-1000, 1000)))
    assert [each.estimate.value for each in found.bias.values()] == [0, 0, 40, 0]
    assert found.psnr.estimate.value == pytest.approx(40)
    assert 0.9 < found.ssim.estimate.value < 1


@pytest.fixture(scope="module")
def autoencoder_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("autoencoder")
    train(run, "train.part=autoencoder", *SMALL, "train.checkpoint_every=5", ranks=2).require(0)
    return run


def test_an_autoencoder_resumes_exactly_is_evaluated_and_does_not_sample(autoencoder_run, tmp_path):
    cut = shutil.copytree(autoencoder_run, tmp_path / "cut")
    shutil.rmtree(checkpoints(cut)[-1])
    train(cut, "train.part=autoencoder", *SMALL, "train.checkpoint_every=5", ranks=2).require(
        0, "Resuming"
    )
    assert differences(autoencoder_run, cut) == []
    assert list(cut.glob("samples/*.png"))
    command("evaluate", cut).require(0, "PSNR")
    command("sample", cut, "--out", tmp_path).require(2, "space.autoencoder=")


@pytest.mark.slow
def test_latent_diffusion_is_scaled_frozen_self_contained_and_resumes(autoencoder_run, tmp_path):
    source, whole = shutil.copytree(autoencoder_run, tmp_path / "source"), tmp_path / "whole"
    options = ("space=latent", f"space.autoencoder={source}", "space.tile=4", "train.steps=4")
    options += (
        "condition=inpaint",
        "train.checkpoint_every=2",
        f"data.cache_dir={tmp_path / 'cache'}",
    )
    train(whole, *options, ranks=2).require(0, "Encoding")
    pipeline = VolumePipeline.from_pretrained(whole / "model")
    before = load_file(next(source.glob("model/*.safetensors")))
    assert all(
        torch.equal(before[name], each) for name, each in pipeline.autoencoder.state_dict().items()
    )
    cached = sorted(tmp_path.glob("cache/volumes/*.v1-*.npy"))
    latents = torch.from_numpy(np.stack([np.load(path) for path in cached]))
    scaled = pipeline.denoiser.space.encode_batch(Batch(None, (), (), precomputed=latents[:, 0]))
    torch.testing.assert_close(scaled.mean((0, 2, 3, 4)), torch.zeros(4), atol=0.1, rtol=0)
    torch.testing.assert_close(scaled.std((0, 2, 3, 4)), torch.ones(4), atol=0.1, rtol=0)
    voxels = torch.from_numpy(
        np.load(cached[0].with_name(cached[0].name.split(".")[0] + ".npy")) / 32767
    )
    torch.testing.assert_close(
        pipeline.denoiser.space.precompute(voxels[None].flip(-1))[0], latents[0, 1]
    )

    save_file(
        {name: 2 * each for name, each in before.items()}, next(source.glob("model/*.safetensors"))
    )
    cut = shutil.copytree(whole, tmp_path / "cut")
    shutil.rmtree(checkpoints(cut)[-1])
    assert "Encoding" not in train(cut, *options, ranks=2).require(0, "Resuming").output
    assert differences(whole, cut) == []
    train(tmp_path / "new", *options).require(0, "Encoding")
    shutil.rmtree(source)
    command("evaluate", whole, "--count=1").require(0, "The autoencoder, on held-out scans")


def test_a_monai_autoencoder_serves_and_travels_with_the_export(tmp_path):
    from monai.networks.nets import AutoencoderKL

    arguments = MONAI | {"with_decoder_nonlocal_attn": True}
    theirs, folder = randomised(AutoencoderKL(**arguments)), tmp_path / "monai"
    folder.mkdir()
    torch.save(
        {f"module.{name}": each for name, each in theirs.state_dict().items()}, folder / "model.pt"
    )
    (folder / "config.json").write_text(json.dumps({"_target_": "AutoencoderKL", **arguments}))
    train(tmp_path / "run", "space=latent", f"space.autoencoder={folder}", "train.steps=2").require(
        0
    )
    pipeline = VolumePipeline.from_pretrained(tmp_path / "run" / "model")
    assert pipeline.sample(1)[0].voxels.shape == (1, 6, 12, 16)
    space, voxels = pipeline.denoiser.space, torch.rand(1, 1, 6, 12, 16) * 2 - 1
    expected = 2 * theirs.reconstruct((voxels.transpose(2, 4) + 1) / 2).transpose(2, 4) - 1
    torch.testing.assert_close(
        space.decode(space.encode(voxels), (6, 12, 16)), expected, atol=1e-3, rtol=0
    )

    (folder / "config.json").write_text(json.dumps(arguments | {"latent_channels": 5}))
    with pytest.raises(InputError, match="must hold the arguments"):
        open_autoencoder(folder, (0, 1))


def test_a_missing_or_unsuitable_autoencoder_is_named(autoencoder_run, smoke_run, tmp_path):
    train(tmp_path, "space=latent").require(2, "train.part=autoencoder")
    train(tmp_path, "space=latent", f"space.autoencoder={smoke_run}").require(
        2, "holds no autoencoder"
    )
    other = (f"space.autoencoder={autoencoder_run}", "data.window=[-500,500]")
    train(tmp_path, "space=latent", *other).require(2, "Leave data.window out")
