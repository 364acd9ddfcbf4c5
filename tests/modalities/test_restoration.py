"""Pairs that are made on the fly: thick slices, and noise."""

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.support.forked import command, train
from tests.support.scans import as_mr, save, scan
from unet3d import Batch, InputError, NoisyScan, ThickSlices, VolumePipeline
from unet3d.diffusion.residual import Residual
from unet3d.kinds.translation.restoration import slice_profiles
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.structs import SLICE_OFFSETS, SOURCE

THICK = ("condition._target_=unet3d.ThickSlices", "condition.thickness=3", "data.shape=[12,12,16]")


def drawn(conditioner, voxels):
    return conditioner.draw(Batch(voxels, ["a"], [0], {}, {}), [torch.Generator().manual_seed(0)])


@pytest.fixture(scope="module")
def sharpener(tmp_path_factory):
    run = tmp_path_factory.mktemp("thick") / "run"
    train(run, *THICK, "train.steps=2").require(0)
    return run


def test_a_slice_profile_is_as_wide_at_half_its_height_as_the_slice_is_thick():
    offsets = torch.linspace(-3, 3, 601)[None, None]
    profile = slice_profiles(offsets)[0, 0]
    assert profile.sum() == pytest.approx(1)
    assert (profile > profile.max() / 2).sum() == pytest.approx(100, abs=2)


def test_the_added_noise_has_the_stated_size():
    conditioner = NoisyScan(40)
    conditioner.window = (-1000, 2000)
    source = drawn(conditioner, torch.zeros(1, 1, 20, 20, 20))[SOURCE]
    assert 1500 * source.std() == pytest.approx(40, rel=0.03)


def test_a_residual_is_undone():
    guess, clean = torch.randn(2, 1, 1, 2, 2, 2).unbind()
    residual, clean = Residual(guess, 12), torch.cat([clean, clean], dim=1)
    torch.testing.assert_close(residual.added(residual.of(clean)), clean)
    assert not residual.of(guess).any()


@pytest.mark.parametrize("make", [lambda: ThickSlices(1), lambda: NoisyScan("40 HU")])
def test_a_wrong_setting_is_named(make):
    with pytest.raises(InputError, match=r"condition\.(thickness|noise) is"):
        make()


def test_thin_slices_give_the_measured_ones_back(sharpener):
    """Even from a model that has learnt nothing."""
    pipeline = VolumePipeline.from_pretrained(sharpener)
    tissue = torch.from_numpy(scan(0, (12, 12, 16))[0].T / 4000).float()[None, None]
    inputs = drawn(pipeline.denoiser.conditioner, tissue)
    inputs = {name: inputs[name] for name in (SOURCE, SLICE_OFFSETS)}
    (sample,) = pipeline.generate(
        pipeline.sampling_settings(0), [PlacedInputs.on_own_grid(pipeline.geometry, inputs)], [0]
    )
    profiles = slice_profiles(inputs[SLICE_OFFSETS])[0].numpy()
    measured = np.einsum("ij,jhw->ihw", profiles, sample.voxels[0])
    assert np.abs(measured - 1000 * inputs[SOURCE][0, 0].numpy()).max() < 2


def test_a_thick_scan_comes_back_thin_and_a_thin_one_is_refused(sharpener, tmp_path):
    values, _, affine = scan()
    thin = VolumePipeline.from_pretrained(sharpener).geometry.spacing[0]
    for name, factor in {"thin": 1, "thick": 3}.items():
        affine[:3, 2] = (0, 0, factor * thin)
        save(tmp_path / f"{name}.nii.gz", values[:, :, :5], affine)
    asked = ("sample", sharpener, "--out", tmp_path / "out", "--sources")
    command(*asked, tmp_path / "thin.nii.gz").require(2, "Give a thicker scan")
    command(*asked, tmp_path / "thick.nii.gz").require(0)
    assert nib.load(tmp_path / "out/thick.nii.gz").shape[2] == 15


def test_a_regressor_gives_one_answer_in_one_pass(tmp_path):
    keys = ("condition._target_=unet3d.NoisyScan", "diffusion=regression", "train.steps=2")
    train(tmp_path / "run", *keys).require(0)
    pipeline, steps = VolumePipeline.from_pretrained(tmp_path / "run"), []
    source = save(tmp_path / "noisy.nii", *scan()[::2])
    first, second = pipeline(2, source=source, steps=5, on_step=lambda: steps.append(1))
    assert len(steps) == 1
    np.testing.assert_array_equal(first.voxels, second.voxels)
    command("evaluate", tmp_path / "run").require(0, "Gaussian filter")
    asked = ("sample", tmp_path / "run", "--sources", source, "--out", tmp_path / "out")
    command(*asked, "--count=2", "--uncertainty").require(2, "regressor")
    command(*asked).require(0, "smooths its noise")


def test_tilted_slices_give_the_upright_ones_result_at_their_own_tilt(sharpener):
    pipeline, (values, _, affine) = VolumePipeline.from_pretrained(sharpener), scan()
    affine[:3, 2] = (0, 0, 3 * pipeline.geometry.spacing[0])
    tilt = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.05, 0.26))
    upright, tilted = (
        pipeline(source=nib.Nifti1Image(values[:, :, :4], own), steps=1)[0]
        for own in (affine, tilt @ affine)
    )
    np.testing.assert_allclose(tilted.voxels, upright.voxels, atol=2)
    np.testing.assert_allclose(tilted.affine, tilt @ upright.affine, atol=0.01)


def test_a_restored_mr_keeps_its_own_units(tmp_path):
    for index in range(3):
        values, _, affine = scan(index)
        source = save(tmp_path / f"mr/{index}.nii.gz", 50 + 7 * as_mr(values), affine)
    keys = (f"data.root={source.parent}", "data.modality=mr", "condition._target_=unet3d.NoisyScan")
    train(tmp_path / "run", *keys, "diffusion=regression", "train.steps=1").require(0)
    said = command("sample", tmp_path / "run", "--sources", source, "--out", tmp_path / "out")
    assert "RU" not in said.require(0).output
    made = nib.load(tmp_path / "out" / source.name).get_fdata()
    assert made.mean() == pytest.approx(nib.load(source).get_fdata().mean(), abs=0.5)
