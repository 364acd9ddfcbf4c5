import json
import re
import shutil

import numpy as np
import pytest
from scipy import ndimage

from tests.support.forked import command, train
from tests.support.runs import checkpoints, metrics
from unet3d.data.formats.nifti import write_nifti
from unet3d.evaluation.metrics.denoising import LINEAR, RAW, TRAINING, VALIDATION
from unet3d.evaluation.verdicts import generalisation_gap, training_verdicts, window_verdicts
from unet3d.structs import Volume

SOUND = {TRAINING: [10, 50], VALIDATION: [11, 52], RAW: [11, 51], LINEAR: [20, 60]}


def evaluate(out, *words):
    command("evaluate", *words, "--out", out).require(0)
    return json.loads((out / "evaluation.json").read_text())


def codes(report):
    return [each["code"] for each in report["verdicts"]]


def write_folder(folder, volumes, name="scan"):
    folder.mkdir()
    for index, each in enumerate(volumes):
        write_nifti(
            folder / f"{name}{index}.nii.gz", Volume(each[None], np.diag([8, 8, 9.6, 1])), ""
        )
    return folder


def test_a_barely_trained_run_is_called_undertrained_in_the_same_bytes_twice(smoke_run, tmp_path):
    report = evaluate(tmp_path / "a", smoke_run, "--count=4")
    evaluate(tmp_path / "b", smoke_run, "--count=4")
    for name in ("evaluation.json", "evaluation.html"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert codes(report) == ["undertrained"]
    assert set(report["denoising"]["error_hu"]) == {TRAINING, VALIDATION, RAW, LINEAR}
    page = (tmp_path / "a" / "evaluation.html").read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}


def test_any_generators_folder_is_judged_and_its_copies_are_named(phantoms, tmp_path):
    real = write_folder(tmp_path / "real", phantoms[:20])
    mixed = write_folder(
        tmp_path / "mixed", [*phantoms[:6, :, :, ::-1], *phantoms[40:44]], "<b>${x}"
    )
    held_out = write_folder(tmp_path / "held", phantoms[[60, 61, 19]])
    report = evaluate(tmp_path, "--real", real, "--synthetic", mixed, "--held-out", held_out)
    assert (codes(report), report["memorisation"]["calibration_scans"]) == (["memorising"], 22)
    pairs = {(m["name"], m["nearest"]) for m in report["memorisation"]["matches"] if m["flagged"]}
    assert pairs >= {(f"<b>${{x}}{index}.nii.gz", f"scan{index}.nii.gz") for index in range(6)}
    assert report["score"] < 0.2
    assert report["conclusion"]["code"] == "copies"
    # The tests' processes cannot load the default network.
    assert "facebook/dinov2-small could not be loaded" in report["standard"]["missing"]
    assert list(report["standard"]["figures"]) == ["ms_ssim"]
    assert "<b>" not in (tmp_path / "evaluation.html").read_text(encoding="utf-8")


def test_a_model_overfitted_on_purpose_is_caught_and_its_samples_are_withheld(tmp_path):
    run = tmp_path / "run"
    fields = np.random.default_rng(0).normal(0, 5000, (12, 8, 16, 16))
    unlike = write_folder(
        tmp_path / "scans", ndimage.gaussian_filter(fields, (0, 1.5, 1.5, 1.5)).astype(np.int16)
    )
    small = (
        f"data.root={unlike}",
        "data.check_hu=false",
        "data.shape=[8,16,16]",
        "train.steps=120",
    )
    train(run, "experiment=overfit", *small).require(0)
    report = evaluate(tmp_path, run, "--count=4")
    assert report["counts"] == {"training": 1, "held_out": 11, "synthetic": 4}
    assert {"overfitting", "memorising"} <= set(codes(report))
    out = tmp_path / "samples"
    command("sample", run, "--out", out).require(2, "seen to copy")
    assert not list(out.rglob("*.nii.gz"))


def test_bad_requests_are_refused_and_nothing_is_overwritten(smoke_run, tmp_path):
    command("evaluate", "--real", tmp_path).require(2, "--synthetic DIR")
    command("evaluate", smoke_run, "--window", 0, 1).require(2, "its own window")
    model = shutil.copytree(smoke_run / "model", tmp_path / "model")
    command("evaluate", model).require(2, "without its run folder")
    other = write_folder(
        tmp_path / "other", np.random.default_rng(0).integers(-1000, 900, (1, 8, 9, 9), np.int16)
    )
    command("evaluate", smoke_run, "--real", other).require(2, "differs from the run's")
    (other / "scan0.nii.gz").write_bytes(b"cut")
    command("evaluate", smoke_run, "--synthetic", other).require(2, "scan0.nii.gz")
    (tmp_path / "evaluation.json").write_text("mine")
    command("evaluate", smoke_run, "--out", tmp_path).require(2, "not written by `unet3d evaluate`")


@pytest.mark.parametrize(
    ("window", "wrong"),
    [
        ((-1000, 1000), False),
        ((-200, 300), False),
        ((-1000, -200), True),
        ((800, 2000), True),
        ((-9000, 9000), True),
    ],
)
def test_a_wrong_window_is_named(phantoms, window, wrong):
    histogram = np.histogram(np.clip(phantoms[:4], *window), 400, window)[0] / phantoms[:4].size
    assert [each.code for each in window_verdicts(histogram, window)] == ["wrong-window"] * wrong


@pytest.mark.parametrize(
    ("changes", "gap", "beyond", "expected"),
    [
        ({}, 1, 1, []),
        ({}, 1, 2, ["undertrained"]),
        ({LINEAR: [8, 40]}, 1, 1, ["undertrained"]),
        ({}, 1.8, 3, ["overfitting"]),
        ({RAW: [7, 40]}, 1, 0, ["average-lags"]),
    ],
)
def test_each_verdict_follows_from_its_curve(changes, gap, beyond, expected):
    assert [each.code for each in training_verdicts(SOUND | changes, gap, beyond)] == expected


def test_an_earlier_checkpoint_is_advised_only_if_there_is_one():
    (without,), (with_one,) = (training_verdicts(SOUND, 2, 0, False, s) for s in ([], [10, 20]))
    assert "checkpoint" not in without.text
    assert "--checkpoint 20" in with_one.text


def test_one_hard_held_out_scan_is_no_overfitting():
    def gap(training, held_out):
        return generalisation_gap({TRAINING: [training], VALIDATION: [held_out]})

    assert gap([30, 60, 45], [80]) == 1
    assert gap([10, 11, 9, 10], [20, 22, 18, 20]) == pytest.approx(2)


@pytest.mark.slow
def test_the_score_during_training_picks_the_best_checkpoint_on_two_ranks(tmp_path):
    options = (
        "train.quality_samples=5",
        "train.validate_every=2",
        "train.steps=6",
        "train.lr=0.03",
    )
    train(tmp_path, *options, "train.keep_checkpoints=1", ranks=2).require(0)
    scores = {line["step"]: line["score"] for line in metrics(tmp_path) if "score" in line}
    best = json.loads((checkpoints(tmp_path)[-1] / "state.json").read_text())["progress"]
    assert list(scores) == [2, 4, 6]
    assert (best["best_step"], best["best_score"]) == min(scores.items(), key=lambda item: item[1])
    report = evaluate(tmp_path, tmp_path, "--count=8")
    assert {point["step"]: point["score"] for point in report["history"]} == scores
    assert report["classifier"]["tells_apart"]
    assert {"go-on", "stop-no-gain"} & set(codes(report))


@pytest.mark.parametrize(
    ("setting", "logged"), [("condition=inpaint", set()), ("data.phantoms=3", {"copies"})]
)
def test_a_run_that_cannot_be_scored_trains_and_is_screened_if_it_can_be(tmp_path, setting, logged):
    train(tmp_path, "train.quality_samples=4", "train.steps=1", setting).require(0)
    assert metrics(tmp_path)[-1].keys() & {"distance", "copies"} == logged
