import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.evaluation.test_extractors import resnet
from tests.support.forked import command, train
from unet3d.evaluation.metrics.descriptors import describe, stack
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.replicates import Groups, kid, sample_metrics
from unet3d.evaluation.metrics.statistics import jackknife
from unet3d.evaluation.ranking import rank
from unet3d.evaluation.scans import Scan, shrunk
from unet3d.jobs.evaluate.reference import common_grid, moved
from unet3d.structs import Geometry

DATA = ("data.phantoms=16", "data.validation_fraction=0.4", "train.preview_every=0")
FINE = (8, 16, 24)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("<i>compared")
    train(folder / "still", *DATA, "train.lr=1e-9", "train.steps=2").require(0)
    learns = ("train.lr=5e-3", "train.steps=30", "train.ema_decay=0.5", "diffusion=v")
    train(folder / "learnt", *DATA, *learns).require(0)
    shutil.copytree(folder / "still", folder / "twin")
    return [folder / name for name in ("still", "learnt", "twin")]


def test_runs_are_compared_on_the_same_scans_and_noise(runs, tmp_path):
    torch.save(resnet("basic", 3, 1).state_dict(), network := tmp_path / "resnet.pt")
    options = "--count=6", "--extractor", network, "--out", tmp_path
    said = command("evaluate", *runs, *options).require(0, "B - A", "KID-MedicalNet").output
    record = json.loads((tmp_path / "comparison.json").read_text())
    assert record["counts"] == {"held_out": 5, "samples": 6}
    assert record["differing"]["train.lr"] == [1e-9, 5e-3, 1e-9]
    assert {"run.dir", "seed"}.isdisjoint(record["differing"])
    learnt, twin = record["runs"]["B"], record["runs"]["C"]
    assert learnt["val_error"]["difference"]["high"] < 0
    assert learnt["val_error"]["verdict"] == "better"
    assert {"distance", "variety", "histogram", "kid", "copies"} <= set(twin)
    assert {value for each in twin.values() for value in each["difference"].values()} == {0}
    assert "training seed" in said
    assert said.count("Which run is better?") == 1
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "<i>" not in page
    pictures = re.findall(r'<img alt="([^"]+)"', page)
    assert pictures[:4] == ["Run A", "Run B", "Run C", "Real scans"]
    assert "Learning curves" in pictures


def test_a_shareable_comparison_has_no_path_and_no_scan(runs, tmp_path):
    command("evaluate", *runs[:2], "--count=2", "--shareable", "--out", tmp_path).require(
        0, "need 5"
    )
    written = "".join(each.read_text("utf-8") for each in tmp_path.glob("comparison-shareable.*"))
    assert "train.lr" in written
    assert [each for each in ("compared", "learnt", 'alt="Real', ".nii") if each in written] == []


def test_runs_that_cannot_be_compared_are_refused_by_the_cause(runs, smoke_run, tmp_path):
    brief = ("train.steps=1", "train.preview_every=0")
    train(tmp_path / "other", *brief, "data.crop=body").require(0)
    train(tmp_path / "all", *brief, "data.validation_fraction=0").require(0)
    out = f"--out={tmp_path / 'out'}"
    command("evaluate", runs[0], tmp_path / "other", out).require(2, "data.crop body")
    command("evaluate", smoke_run, tmp_path / "all", out).require(2, "No scan is held out by every")
    command("evaluate", *runs, "--synthetic", tmp_path, out).require(2, "Drop --synthetic")
    assert not (tmp_path / "out").exists()


def draw_unseen_phantoms():
    """Have every model draw perfect samples on its own grid."""
    from unet3d import VolumePipeline
    from unet3d.data.phantom import draw_phantom

    generate = VolumePipeline.generate

    def perfectly(self, settings, placed, indices, *arguments, **options):
        (sample,) = generate(self, settings, placed, indices, *arguments, **options)
        scan = draw_phantom(77, indices[0], FINE)[0].voxels[0].clip(-1000, 1000)
        voxels = shrunk(scan.astype(np.float32), self.geometry.shape)
        return [replace(sample, voxels=voxels[None])]

    VolumePipeline.generate = perfectly


def test_a_coarse_run_is_charged_for_being_coarse(tmp_path):
    command("phantom", "--out", tmp_path / "scans", "--count=8", "--shape", *FINE).require(0)
    brief = (f"data.root={tmp_path / 'scans'}", "train.steps=1", "train.preview_every=0")
    train(tmp_path / "coarse", *brief, "data.shape=[4,8,12]").require(0)
    train(tmp_path / "fine", *brief, "data.shape=[8,16,24]").require(0)
    words = tmp_path / "coarse", tmp_path / "fine", "--count=7", "--steps=1", "--out", tmp_path
    command("evaluate", *words, setup=draw_unseen_phantoms).require(0, "B is better", "own spacing")
    record = json.loads((tmp_path / "comparison.json").read_text())
    assert (record["conclusion"]["better"], record["geometry"]["shape"]) == ("B", [*FINE])
    assert "val_error" not in record["runs"]["A"]


def test_the_common_grid_is_what_all_cover_and_blurs_no_run_that_nearly_has_it():
    near = Geometry((10, 50, 60), (3.1, 1.04, 1.04), (-1000, 1500))
    coarse = Geometry((10, 30, 20), (6, 2, 2), (-500, 2000))
    grid = common_grid([near, coarse], np.array([3.0, 1, 1]))
    assert (grid.shape, grid.spacing, grid.window) == ((10, 50, 40), (3, 1, 1), (-500, 1500))
    volume = np.random.default_rng(0).integers(-1000, 1000, near.shape)
    kept = moved(Scan.held("", volume), near, grid).load()
    assert np.array_equal(kept, volume[..., 10:50].clip(min=-500))
    vast = common_grid([coarse, coarse], np.array([0.1, 0.1, 0.1]))
    assert 2**23 < np.prod(vast.shape) < 1.02 * 2**24


def figure(value, seed, title="Score (0 is best)"):
    noise = np.random.default_rng(seed).normal(0, 0.01, 8)
    return Metric.of_replicates(title, value + np.r_[0, noise])


@pytest.mark.parametrize(
    ("scores", "copying", "better", "words"),
    [
        ((0.9, 0.3), "", "B", "B is worse than A in histogram distance"),
        ((0.32, 0.3), "", None, "Chance explains the gap to A"),
        ((0.9, 0.3, 0.31), "", None, "Chance explains the gap to C"),
        ((0.9, 0.3), "B", "A", "B copies patients"),
        ((0.9, 0.3), "AB", None, "each copies"),
    ],
)
def test_a_run_is_better_only_beyond_chance_and_without_copies(scores, copying, better, words):
    runs = {
        name: {
            "score": figure(score, at),
            "histogram": figure(at, at, "Histogram distance (HU)"),
            "copies": replace(figure(0, 0), beyond_baseline=name in copying),
        }
        for at, (name, score) in enumerate(zip("ABC", scores, strict=False))
    }
    found = rank(runs, "score")
    assert found.better == better
    assert words in " ".join([found.text, *found.reasons])


def test_the_interval_of_a_mean_covers_the_truth_though_a_patients_scans_are_alike():
    rng, patients, covered = np.random.default_rng(0), np.repeat(np.arange(20), 3), 0
    for _ in range(400):
        values = rng.normal(size=20)[patients] + 0.1 * rng.normal(size=60)
        found = jackknife(Groups(patients).mean_of_scans(values))
        covered += found.low < 0 < found.high
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize(
    ("best", "first", "second", "verdict"),
    [
        ("low", 1.0, 1.4, "worse"),
        ("high", 1.0, 1.4, "better"),
        (1.0, 1.0, 1.4, "worse"),
        (1.0, 0.5, 0.9, "better"),
        (1.0, 1.4, 1.1, "better"),
        (1.0, 0.8, 1.2, None),
    ],
)
def test_a_run_is_better_if_it_is_nearer_to_the_metrics_best(best, first, second, verdict):
    noise = np.random.default_rng(0).normal(0, 0.003, (2, 9))
    noise[:, 0] = 0
    reference = Metric.of_replicates("", first + noise[0], best)
    other = Metric.of_replicates("", second + noise[1], best)
    assert other.verdict_against(reference) == verdict
    assert other.difference_from(reference).value == pytest.approx(second - first)


def test_the_variety_of_real_scans_is_the_best():
    rng, geometry = np.random.default_rng(0), Geometry((4, 8, 8), (1, 1, 1), (-1000, 1000))
    volumes = rng.normal(0, 50, (5, 4, 8, 8))
    described = stack(describe(v, geometry) for v in volumes)
    metrics = sample_metrics(described, described, Groups(list("abcde"), 5), geometry)
    assert metrics["variety"].best == metrics["variety"].estimate.value == 1


def test_kid_prefers_the_run_whose_features_lie_nearer_to_the_scans():
    real, near, far = np.random.default_rng(0).normal(size=(3, 12, 2, 20))
    groups = Groups(list("abcdefghijkl"), 10)
    first, second = (kid({"axial": real}, {"axial": v[:10]}, groups, "") for v in (near, far + 1))
    assert first.estimate.low < 0 < first.estimate.high
    assert second.verdict_against(first) == "worse"
