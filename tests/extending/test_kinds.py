"""A new kind of model needs one folder, and one line that registers it."""

import re

import nibabel as nib
import numpy as np
import pytest

from tests.support.forked import command
from tests.support.paths import CHECKOUT
from unet3d.jobs.trained_run import TrainedRun
from unet3d.kinds import KINDS


def register():
    KINDS.insert(0, "tests.extending.toy_kind")


def test_a_toy_kind_is_proposed_fitted_sampled_judged_and_exported(tmp_path, monkeypatch):
    def run(*words):
        return command(*words, setup=register)

    monkeypatch.chdir(tmp_path)
    command("phantom", "--out=scans", "--count=4", "--shape", 4, 8, 8).require(0)
    run("audit", "scans", "--toy", "--write-config=toy.yaml").require(0)
    training = ("train", "experiment=toy.yaml", "run.dir=run", "train.steps=1")
    run(*training, "data.patch=[4,4,4]").require(2, "A toy takes whole volumes")
    run(*training, "train.validate_every=0", "train.preview_every=0").require(0)

    brief = ("--trust-remote-code", "--count=1", "--steps=1")
    run("sample", "run", "--out=samples", *brief).require(0)
    trained = TrainedRun(tmp_path / "run", trust_remote_code=True)
    level = np.mean([case.load() for case in trained.cohort.training])
    expected = trained.settings.scale.denormalise(np.float32([level]))[0]
    assert nib.load("samples/sample_0_0000.nii.gz").get_fdata() == pytest.approx(expected, abs=1)
    run("evaluate", "run", "--extractor=none", *brief).require(0, "The toy has a section.")
    run("export", "run", "--out=model", "--no-evaluation", "--trust-remote-code").require(0)
    assert "It is a toy." in (tmp_path / "model" / "README.md").read_text()


def test_no_verb_knows_a_kind_by_its_keys_or_classes():
    """import-linter sees to it that none imports one."""
    names = r"\.cascade\.|Cascade|Lesion|inserts_lesions|Atlas"
    files = [*CHECKOUT.glob("unet3d/cli/*.py"), *CHECKOUT.glob("unet3d/jobs/**/*.py")]
    assert [file.name for file in files if re.search(names, file.read_text())] == []
