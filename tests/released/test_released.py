"""What each release stored must still open, resume and give the same samples."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released.make import COMMON, RUNS, SAMPLES
from tests.support.forked import command
from unet3d.data.formats.nifti import read_nifti

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/scans"))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_stored_run_samples_as_it_did_and_resumes(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
    if name in SAMPLES:
        words = ("sample", name, *SAMPLES[name], "--device=cpu")
        command(*words, f"--out={name}/generated").require(0, "1 were already done")
        command(*words, "--out=again").require(0)
        (stored,) = Path(name).glob("generated/*.nii.gz")
        before, now = read_nifti(stored), read_nifti(Path("again", stored.name))
        np.testing.assert_allclose(now.voxels, before.voxels, atol=2)
        np.testing.assert_array_equal(now.affine, before.affine)
    resumed = command("train", *COMMON, *RUNS[name], "train.steps=3", f"run.dir={name}")
    resumed.require(0, "Resuming from step 2")
