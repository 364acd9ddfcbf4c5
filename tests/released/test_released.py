"""What each release stored must still open, resume as it would have and give the same samples."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released.make import MODIFIED_NS, RUNS, SAMPLES, UTILITY, WORKPLACE, resume
from tests.support.forked import command
from tests.support.runs import contents
from unet3d import VolumePipeline
from unet3d.config.data import preprocessing
from unet3d.config.load import load_config
from unet3d.config.stored import stored_config
from unet3d.data.cohort.survey import survey
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.preparation.cache import Cache

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/scans"))
STORED = [
    (release.name, name) for release in RELEASES for name in RUNS if (release / name).is_dir()
]


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_run_samples_as_it_did_and_resumes(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "release"))
    if name in SAMPLES:
        words = ("sample", name, *SAMPLES[name], "--device=cpu")
        command(*words, f"--out={name}/generated").require(0, "1 were already done")
        command(*words, "--out=again").require(0)
        (stored,) = Path(name).glob("generated/*.nii.gz")
        before, now = read_nifti(stored), read_nifti(Path("again", stored.name))
        np.testing.assert_allclose(now.voxels, before.voxels, atol=2)
        np.testing.assert_array_equal(now.affine, before.affine)
    expected = json.loads((HERE / f"{release}.json").read_text())[name]
    assert resume(name) == pytest.approx(expected, rel=1e-4)


def test_a_stored_export_samples_as_its_run_did_and_can_be_fine_tuned():
    release = HERE / "5dcc57a"
    (sample,) = VolumePipeline.from_pretrained(release / "export")()
    stored = read_nifti(release / "guided" / "generated" / "sample_0_0000.nii.gz")
    np.testing.assert_allclose(sample.voxels, stored.voxels, atol=2)
    tuned = load_config([f"train.init_from={release / 'export'}"])
    assert (tuned.data.window, tuned.diffusion.target) == ([-1000, 1400], "v")


def test_a_stored_cascades_export_samples_as_its_run_did():
    (sample,) = VolumePipeline.from_pretrained(HERE / "0.2.0" / "export")()
    stored = read_nifti(HERE / "0.2.0" / "cascade" / "generated" / "sample_0_0000.nii.gz")
    np.testing.assert_allclose(sample.voxels, stored.voxels, atol=2)


def test_a_stored_study_is_scored_and_stored_segmenters_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "0.2.0", tmp_path / "release"))
    command("reading", "study", "--answers", "study/answers.csv").require(0)
    (reader,) = json.loads(Path("study/result.json").read_text())["readers"].values()
    assert reader["accuracy"]["value"] == 1

    def scores():
        (arm,) = json.loads(Path("utility/utility.json").read_text())["arms"].values()
        return arm["dice"]

    before = scores()
    result = command(*UTILITY, "--seeds=3").require(0, "seed 2", "flipped sided labels")
    assert "seed 0" not in result.output
    assert scores()[:2] == before


def test_a_stored_cache_is_used_as_it_is(tmp_path, monkeypatch):
    release = shutil.copytree(HERE / "5dcc57a", tmp_path / "release")
    for scan in release.glob("scans/*/*.nii.gz"):
        os.utime(scan, ns=(MODIFIED_NS, MODIFIED_NS))
    settings = preprocessing(stored_config(release / "guided" / "config.yaml").data)
    before, realpath = contents(release / "cache"), os.path.realpath

    def where_it_was(path, **options):
        return realpath(path, **options).replace(str(release), str(WORKPLACE))

    monkeypatch.setattr(os.path, "realpath", where_it_was)
    found = survey(release / "scans", settings, Cache(release / "cache" / "volumes"))
    assert len(found.cached) == 2
    assert contents(release / "cache") == before
