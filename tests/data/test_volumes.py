"""Resampling, the cache, the sample stream and the phantom."""

import itertools
import os
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Zoom
from scipy import ndimage

from tests.support import scans
from tests.support.forked import command, train
from tests.support.scans import ORIENTATIONS, SETTINGS, save, save_scan, surveyed, tensor
from unet3d.data.phantom import Tissue, draw_phantom
from unet3d.data.preparation import cache
from unet3d.data.stream.augment import Augmentation
from unet3d.data.stream.examples import ExampleStream, rank_positions
from unet3d.data.stream.loader import choose_workers
from unet3d.runtime.placement import Placement

PLAIN = replace(SETTINGS, window=(-1000, 1000), check_hu=False)


def test_resizing_is_a_gaussian_then_linear_interpolation(tmp_path):
    values, _, affine = scans.scan()
    factors = np.divide(values.T.shape, PLAIN.shape)
    smooth = ndimage.gaussian_filter(
        np.clip(values.T, -1e3, 1e3), (factors - 1) / 2, mode="nearest"
    )
    expected = ndimage.zoom(smooth, 1 / factors, order=1, mode="nearest", grid_mode=True)
    resized = tensor(save(tmp_path / "ct.nii", values, affine), PLAIN)[0]
    np.testing.assert_allclose(resized * 1000, expected, atol=1)


def test_fine_stripes_do_not_alias(tmp_path):
    stripes = np.tile(np.where(np.arange(100) % 2, 500, -500)[:, None, None], (1, 16, 7))
    resized = tensor(save(tmp_path / "ct.nii", stripes.astype("i2"), np.eye(4)), PLAIN)
    assert np.abs(resized[..., 1:-1]).max() < 0.01


def test_at_its_own_spacing_a_scan_is_cropped_and_padded_untouched(tmp_path):
    values, _, affine = scans.scan()
    settings = replace(PLAIN, shape=(16, 21, 48), spacing=(8.0, 8.0, 8.0))
    result = tensor(save(tmp_path / "ct.nii", values, affine), settings)[0] * 1000
    np.testing.assert_allclose(result[2:14], np.clip(values.T, -1000, 1000)[:, 5:26], atol=0.01)
    assert (result[[0, 1, 14, 15]] == -1000).all()


def test_only_changed_files_and_damaged_entries_are_done_again(tmp_path, monkeypatch):
    paths = [save_scan(tmp_path / "scans" / f"{index}.nii", index) for index in range(4)]
    first = surveyed(tmp_path / "scans")
    expected, done, real = first.cached["2.nii"].load(), [], cache.preprocess
    monkeypatch.setattr(
        cache, "preprocess", lambda case, s: done.append(case.name) or real(case, s)
    )
    assert surveyed(tmp_path / "scans").cached == first.cached
    assert done == []

    save_scan(paths[0], 9)
    Path(first.cached["1.nii"].path).with_suffix(".json").unlink()  # As after a kill.
    os.truncate(first.cached["2.nii"].path, 200)
    again = surveyed(tmp_path / "scans")
    assert sorted(done) == ["0.nii", "1.nii", "2.nii"]
    np.testing.assert_array_equal(again.cached["2.nii"].load(), expected)
    surveyed(tmp_path / "scans", replace(SETTINGS, window=(0, 80)))
    assert len(done) == 3 + 4


@pytest.fixture
def cases(tmp_path):
    for index in range(5):
        save_scan(tmp_path / "scans" / f"{index}.nii", index)
    return list(surveyed(tmp_path / "scans").cached.values())


def test_each_epoch_has_every_case_once_in_a_new_order(cases):
    names = ExampleStream(cases, Augmentation(), seed=0)[range(20)].names
    epochs = [names[start : start + 5] for start in range(0, 20, 5)]
    assert all(sorted(epoch) == [case.name for case in cases] for epoch in epochs)
    assert len(set(epochs)) > 2


@pytest.mark.parametrize(("world", "batch"), [(1, 6), (2, 3), (6, 1)])
def test_ranks_share_the_stream_without_gap_or_overlap(world, batch):
    ranks = [rank_positions(10, batch, Placement(rank, world)) for rank in range(world)]
    taken = [at for step in itertools.islice(zip(*ranks, strict=True), 3) for b in step for at in b]
    assert taken == list(range(10, 28))


def test_flips_are_left_right_and_zooms_keep_their_range():
    ball = torch.zeros(1, 40, 60, 60)
    ball[0, 10:30, 10:40, 10:40] = 1
    augment, rng = Augmentation(0.5, 0.5, (0.9, 1.1)), np.random.default_rng(0)
    results = [augment.draw(rng)(ball)[0].numpy() for _ in range(200)]
    centres = np.array([ndimage.center_of_mass(each) for each in results])
    scales = np.cbrt([each.sum() / ball.sum().item() for each in results])
    assert (centres[:, 2] > 29.5).mean() == pytest.approx(0.5, abs=0.1)
    assert (centres[:, 1] < 29.5).all()
    assert (np.abs(scales - 1) > 1e-4).mean() == pytest.approx(0.5, abs=0.1)
    assert (scales.min(), scales.max()) == pytest.approx((0.9, 1.1), abs=0.02)


@pytest.mark.parametrize("factor", [0.9, 1.07])
@pytest.mark.parametrize("shape", [(1, 26, 31, 40), (1, 1, 1, 9)])
def test_the_zoom_is_monais_trilinear_one(shape, factor):
    voxels, rng = torch.rand(shape), np.random.default_rng(0)
    zoomed = Augmentation(0, 1, (factor, factor)).draw(rng)(voxels)
    if 1 in shape[1:]:
        assert zoomed.shape == shape
    else:
        expected = Zoom(factor, mode="trilinear", padding_mode="edge")(voxels)
        torch.testing.assert_close(zoomed, expected.as_tensor())


@pytest.mark.parametrize(
    ("requested", "on_gpu", "cores", "expected"),
    [
        (None, False, 9, 0),
        (None, True, 9, 4),
        (None, True, 1, 1),
        (6, False, 9, 6),
        (6, True, 2, 2),
    ],
)
def test_workers_fit_the_tightest_limit(requested, on_gpu, cores, expected):
    workers, notice = choose_workers(requested, on_gpu, {"cores": cores, "RAM": 20})
    assert workers == expected
    assert (notice is not None) == (requested == 6 and cores == 2)


def test_phantoms_have_every_tissue_in_true_hu_and_vary():
    drawn = [draw_phantom(0, index) for index in range(4)]
    expected = {"BACKGROUND": -1000, "FAT": -100, "MUSCLE": 50, "BLADDER": 8, "PROSTATE": 38}
    for image, labels in drawn:
        medians = {t.name: np.median(image.voxels[labels.voxels == t]) for t in Tissue}
        assert {name: medians[name] for name in expected} == pytest.approx(expected, abs=20)
        assert medians["BONE"] > 550 > medians["MARROW"] > 120
        assert medians["GAS"] < -700
        assert 5 < image.voxels[0, :, :3, :3].std() < 20
    assert min((a[1].voxels != b[1].voxels).mean() for a, b in itertools.pairwise(drawn)) > 0.05
    np.testing.assert_array_equal(draw_phantom(0, 3)[0].voxels, drawn[3][0].voxels)


def test_a_marker_on_the_patients_left_is_on_the_left_of_a_sample(tmp_path):
    values = np.random.default_rng(0).normal(-100, 10, (16, 12, 6)).astype("i2")
    values[:5] = 900  # The lowest x in RAS is the patient's left.
    for index in (5, 22, 47):
        save(
            tmp_path / "scans" / f"{index}.nii", values, np.diag([4, 4, 4, 1]), ORIENTATIONS[index]
        )
    data = (
        f"data.root={tmp_path / 'scans'}",
        "data.augment.flip_probability=0",
        "data.check_hu=false",
    )
    recipe = ("diffusion=clean", "train.optimizer=muon", "train.lr=1e-2", "train.steps=150")
    train(tmp_path / "run", *data, *recipe).require(0)
    command("sample", tmp_path / "run", "--allow-copies", "--out", tmp_path / "out").require(0)
    for path in (tmp_path / "out").glob("*.nii.gz"):
        sample = nib.load(path)
        bright = nib.affines.apply_affine(sample.affine, np.argwhere(sample.get_fdata() > 400))
        assert len(bright) > 100
        assert (bright[:, 0] < 0).mean() > 0.95
