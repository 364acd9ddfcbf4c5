"""A target for a given source: how pairs meet, and what sampling and evaluation give."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.support.forked import command, train
from tests.support.scans import as_mr, save, scan
from unet3d import VolumePipeline
from unet3d.config import build
from unet3d.data.formats.volumes import read_origin
from unet3d.data.stream.examples import plain_batch
from unet3d.jobs.trained_run import TrainedRun
from unet3d.kinds.translation.baselines import (
    Pair,
    best_gaussian_filter,
    cubic_interpolation,
    one_value,
)
from unet3d.kinds.translation.metrics import errors_of
from unet3d.structs import SOURCE, VALID, Geometry


def corners(image):
    """Of the field of view, in mm."""
    ends = nib.affines.apply_affine(image.affine, [[-0.5] * 3, np.array(image.shape) - 0.5])
    return np.sort(ends, axis=0)


def first_example(run):
    cohort = TrainedRun(run).cohort
    return plain_batch(cohort.training[0], cohort.vocabulary)


def test_pairs_meet_by_world_position(translator):
    example = first_example(translator)
    valid = example.images[VALID] > 0.5
    assert valid[0, 0, 1:5].all()
    assert not valid[0, 0, [0, 5]].any()
    body, source = example.voxels > -0.5, example.images[SOURCE] > -0.7
    shifts = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]
    agreeing = [(body == source.roll(shift, (3, 4)))[valid].sum() for shift in shifts]
    assert agreeing[0] > max(agreeing[1:])


def test_pairs_are_augmented_together(translator):
    run = TrainedRun(translator)
    run.config.data.augment.zoom_probability = 1
    stream = build.stream(build.blueprint(run.config, run.cohort))
    for position in range(8):
        example = stream[[position]]
        valid = example.images[VALID] > 0.99
        body, source = example.voxels[valid] > -0.5, example.images[SOURCE][valid] > -0.7
        assert (body == source).float().mean() > 0.85


def test_the_loss_counts_only_where_both_exist(translator):
    denoiser, example = (
        VolumePipeline.from_pretrained(translator).denoiser,
        first_example(translator),
    )
    noised = denoiser.add_noise(example, [torch.Generator()])
    for depth, counts in ((0, False), (1, True)):
        prediction = noised.target.clone()
        prediction[:, :, depth] += 1
        assert bool(sum(denoiser.loss(prediction, noised).values()) > 0) == counts


def test_the_audit_names_a_pair_that_is_badly_aligned(tmp_path):
    rows = ["image,source"]
    for index, shift in enumerate((0, 0, 5)):
        values, _, affine = scan(index)
        save(tmp_path / f"ct{index}.nii", values, affine)
        save(tmp_path / f"mr{index}.nii", np.roll(as_mr(values), shift, 0), affine)
        rows.append(f"ct{index}.nii,mr{index}.nii")
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    keys = (
        "condition=image",
        "data.source_modality=mr",
        "--html",
        tmp_path / "audit.html",
        "--json",
    )
    said = command("audit", tmp_path / "pairs.csv", *keys).require(0).output
    findings = json.loads(said[said.index("{") :].splitlines()[0])["findings"]
    (found,) = (each for each in findings if each["code"] == "misaligned")
    assert "ct2.nii" in json.dumps(found)


def test_a_result_covers_its_whole_source_under_its_name(translator, tmp_path):
    values, _, affine = scan(9, (24, 32, 48))
    affine[:3, 2] *= 2  # Twice as long as what the model saw.
    source = save(tmp_path / "mr/long one.nii.gz", as_mr(values), affine)
    out = tmp_path / "out"
    command("sample", translator, "--sources", source.parent, "--out", out).require(0, "patient")
    result, geometry = nib.load(out / source.name), TrainedRun(translator).pipeline().geometry
    assert result.shape[2] > geometry.shape[0]
    np.testing.assert_allclose(result.header.get_zooms()[::-1], geometry.spacing, rtol=1e-4)
    beyond = (corners(result) - corners(nib.load(source))) * [[-1], [1]]
    assert (beyond > -0.02 * max(geometry.spacing)).all()
    assert (beyond < max(geometry.spacing)).all()
    assert read_origin(out / source.name).voxels == "derived"


def test_uncertainty_is_the_mean_and_deviation_of_the_samples(translator, pairs, tmp_path):
    asked = ("sample", translator, "--sources", pairs / "mr/0.nii.gz", "--out", tmp_path)
    command(*asked, "--uncertainty").require(2, "--count 2 or more")
    command(*asked, "--uncertainty", "--count", 3).require(0)
    samples = [nib.load(tmp_path / f"0_s00{n}.nii.gz").get_fdata() for n in range(3)]
    mean, deviation = (
        nib.load(tmp_path / f"uncertainty/0_{kind}.nii.gz").get_fdata()
        for kind in ("mean", "deviation")
    )
    np.testing.assert_allclose(mean, np.mean(samples, 0), atol=1e-2)
    np.testing.assert_allclose(deviation, np.std(samples, 0, ddof=1), atol=1e-2)
    assert deviation.max() > 0


def test_a_missing_source_is_named(translator, tmp_path):
    command("sample", translator, "--out", tmp_path).require(2, "--sources")
    train(tmp_path / "run", "condition=image").require(2, "source")


@pytest.mark.parametrize("space", ["wavelet", "latent"])
def test_a_source_combines_with_a_mask_patches_and_each_space(
    train_on_pairs, pairs, tmp_path, space
):
    keys = [f"space={space}", "condition.with_mask=true"]
    if space == "wavelet":
        keys += ["data.patch=[4,8,8]"]
    else:
        small = ("autoencoder.widths=[8]", "autoencoder.factors=[2,2,2]", "train.steps=1")
        train(tmp_path / "codec", "train.part=autoencoder", *small).require(0)
        keys += ["diffusion=v", f"space.autoencoder={tmp_path / 'codec'}"]
    pipeline = VolumePipeline.from_pretrained(train_on_pairs(tmp_path / "run", *keys))
    first, second = (
        pipeline(source=pairs / f"mr/{n}.nii.gz", mask=pairs / "masks/0.nii.gz", steps=2)[0]
        for n in range(2)
    )
    assert first.labels.any()
    assert first.labels.shape == first.voxels.shape
    assert not np.array_equal(first.voxels, second.voxels)


def test_evaluation_sets_the_model_beside_a_baseline(translator, tmp_path):
    said = command("evaluate", translator, "--count", 2, "--out", tmp_path)
    said.require(0, "Mean of 2", "One value", "not a finding")
    sample, mean, baseline = json.loads((tmp_path / "evaluation.json").read_text())[
        "paired"
    ].values()
    # Two steps teach nothing, and averaging noise always helps.
    assert sample["mae"]["value"] > mean["mae"]["value"] > baseline["mae"]["value"] > 0


def test_the_metrics_count_the_body_alone():
    truth = scan()[0].T.astype(float)
    body, geometry = truth > -500, Geometry(truth.shape, (1, 1, 1), (-1024, 3000))
    pair = Pair("a", "a", truth, body, truth)
    found = errors_of(pair, np.where(body, truth + 40, 999), geometry)
    assert found["mae"] == pytest.approx(40)
    assert found["psnr"] == pytest.approx(20 * np.log10(4024 / 40))
    assert errors_of(pair, np.where(body, truth, 999), geometry)["ssim"] == pytest.approx(
        1, abs=1e-3
    )
    noisy = truth + np.random.default_rng(0).normal(0, 300, truth.shape)
    assert errors_of(pair, noisy, geometry)["ssim"] < found["ssim"] < 1


def test_each_baseline_does_its_job():
    ramp = np.broadcast_to(np.arange(13.0)[:, None, None] ** 2, (13, 8, 8))
    body = np.ones(ramp.shape, bool)
    thick = Pair("a", "a", ramp, body, ramp[::4], np.arange(0, 13, 4))
    np.testing.assert_allclose(cubic_interpolation(thick), ramp, atol=1e-6)
    noisy = Pair("a", "a", ramp, body, ramp + np.random.default_rng(0).normal(0, 40, ramp.shape))
    assert np.abs(best_gaussian_filter([noisy])[1](noisy) - ramp).mean() < 10
    assert (one_value([noisy], -1000, "HU")[1](noisy) == 36).all()


def test_a_translator_is_compared_with_a_regressor_and_handed_over(
    train_on_pairs, translator, pairs, tmp_path
):
    spacing = "data.spacing=[16,21.33,24]"
    regressor = train_on_pairs(tmp_path / "regressor", spacing, "diffusion=regression")
    command("evaluate", translator, regressor, "--count=2", "--out", tmp_path).require(0)
    figures = json.loads((tmp_path / "comparison.json").read_text())["runs"]
    assert figures["B"]["mae"]["value"] == figures["B"]["mae_of_mean"]["value"]

    command("export", translator, "--count=1", "--out", tmp_path / "model").require(0)
    card = (tmp_path / "model" / "README.md").read_text(encoding="utf-8")
    assert "--sources DIR" in card
    assert f"| MAE (HU) | {figures['A']['mae']['value']:.3g} " in card
    words = ("--real", pairs / "pairs.csv", "--count=1", "--shareable", "--out", tmp_path)
    command("evaluate", tmp_path / "model", *words).require(0, "6 held-out patients")
    assert "<img" not in (tmp_path / "evaluation-shareable.html").read_text(encoding="utf-8")
