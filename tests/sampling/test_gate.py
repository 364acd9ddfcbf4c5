"""No patient leaves as synthetic: sampling, evaluation and export under their default settings."""

import json
import shutil
from dataclasses import replace
from functools import partial

import nibabel as nib
import numpy as np
import pytest

from tests.support.forked import command, train
from unet3d import VolumePipeline
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.formats.volumes import read_origin


@pytest.fixture(scope="module")
def ward(once):
    """A run that follows masks, and one that does not, on six scans of the model's own shape."""

    def make(folder):
        command("phantom", "--out", folder / "scans", "--count=6", "--shape", 6, 12, 16).require(0)
        for condition in ("none", "mask"):
            brief = ("train.steps=1", "train.preview_every=0", f"condition={condition}")
            train(folder / condition, f"data.root={folder / 'scans'}", *brief).require(0)

    return once("ward of six", make)


@pytest.fixture
def run(ward, tmp_path):
    return shutil.copytree(ward / "none", tmp_path / "run")


def patient(ward, number=0):
    return ward / "scans" / "imagesTr" / f"phantom_{number:04d}.nii.gz"


def copy_patient(scan, spared):
    """Make the model draw this patient, except for the samples whose index is `spared`."""
    generate, voxels = VolumePipeline.generate, read_nifti(scan).voxels.clip(-1000, 1000)

    def by_heart(self, settings, placed, indices, *arguments, **options):
        samples = generate(self, settings, placed, indices, *arguments, **options)
        pairs = zip(indices, samples, strict=True)
        return [each if spared(at) else replace(each, voxels=voxels) for at, each in pairs]

    VolumePipeline.generate = by_heart


def all_but_the_second(index):
    return index != 1


def only_the_first(index):
    return index == 0


def record(out, name):
    return json.loads((out / "records" / f"{name}.json").read_text())


def evaluated(run, folder):
    words = ("evaluate", run, "--synthetic", folder, "--extractor=none", "--out", run / "report")
    return command(*words).require(0), json.loads((run / "report/evaluation.json").read_text())


def test_a_copy_is_withheld_and_drawn_again_or_marked_on_request(ward, run, tmp_path):
    copying = partial(copy_patient, patient(ward), all_but_the_second)
    words = ("sample", run, "--count=3", "--out")
    command(*words, tmp_path / "a", setup=copying).require(0, "3 passed", "1 copies were withheld")
    second = read_nifti(tmp_path / "a" / "sample_0_0001.nii.gz")
    assert np.abs(second.voxels - read_nifti(patient(ward)).voxels).mean() > 100
    assert record(tmp_path / "a", "sample_0_0001")["draws"] == 2
    assert "phantom_" not in "".join(p.read_text() for p in tmp_path.glob("a/records/*"))
    command(*words, tmp_path / "b", "--allow-copies", setup=copying).require(0)
    origins = [read_origin(path).voxels for path in sorted(tmp_path.glob("b/*.nii.gz"))]
    assert origins == ["synthetic", "derived", "synthetic"]


def test_a_model_that_mostly_copies_leaves_nothing_and_says_so_itself(ward, run, tmp_path):
    copying, out = partial(copy_patient, patient(ward), only_the_first), tmp_path / "out"
    command("sample", run, "--out", out, setup=copying).require(2, "mostly copies", "--checkpoint")
    assert not [*out.rglob("*.nii.gz"), *out.rglob("*.png")]
    with pytest.warns(UserWarning, match="patient data"):
        (sample,) = VolumePipeline.from_pretrained(run)()
    assert sample.origin.voxels == "derived"
    export = ("export", run, "--no-evaluation", "--out", tmp_path / "model")
    command(*export).require(2, "seen to copy")
    command(*export, "--allow-copies").require(0, "patient data")
    assert VolumePipeline.from_pretrained(tmp_path / "model").copies
    tuned = (f"train.init_from={run}", "train.steps=1", "train.preview_every=0")
    train(tmp_path / "tuned", *tuned).require(0)
    assert VolumePipeline.from_pretrained(tmp_path / "tuned").copies


def test_one_copy_among_the_cards_samples_stops_an_export(ward, run, tmp_path):
    copying = partial(copy_patient, patient(ward), all_but_the_second)
    words = ("export", run, "--count=12", "--out", tmp_path / "model")
    command(*words, setup=copying).require(2, "is sure of 1,")
    assert not list(tmp_path.glob("model/*.json"))


def test_what_cannot_be_screened_says_so_and_is_screened_later(ward, run, tmp_path):
    model, out = shutil.copytree(run / "model", tmp_path / "elsewhere" / "model"), tmp_path / "out"
    copying = partial(copy_patient, patient(ward), all_but_the_second)
    words = ("sample", model, "--count=2", "--out", out)
    command(*words, setup=copying).require(0, "2 were not screened")
    assert record(out, "sample_0_0000")["screen"]["result"] == "not screened"
    command(*words, "--real", ward / "scans", setup=copying).require(
        0, "1 were already", "2 passed"
    )
    assert record(out, "sample_0_0001")["draws"] == 2


def test_a_fine_tuned_model_is_screened_for_its_sources_patients(ward, tmp_path):
    tuned = (f"train.init_from={ward / 'none'}", "data.phantoms=3", "train.steps=1")
    train(tmp_path / "run", *tuned, "train.preview_every=0").require(0)
    copying = partial(copy_patient, patient(ward, 5), all_but_the_second)
    words = ("sample", tmp_path / "run", "--count=2", "--out", tmp_path / "out")
    command(*words, setup=copying).require(0, "1 copies were withheld")


def test_evaluation_answers_for_every_file_of_the_folder(ward, run, tmp_path):
    out = tmp_path / "out"
    command("sample", run, "--out", out).require(0)
    result, report = evaluated(run, out)
    assert report["sending"]["may_send"], result.output
    listed = {each["name"] for each in report["sending"]["files"]}
    assert listed == {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}

    shutil.copy(patient(ward, 1), out / "sample_0_0009.nii.gz")
    (out / "notes").mkdir()
    (out / "notes" / ".patients.csv").write_text("name\n")
    copy = nib.load(patient(ward, 2))
    copy.header["descrip"] = nib.load(out / "sample_0_0000.nii.gz").header["descrip"]
    nib.save(copy, out / "copy.nii.gz")
    result, report = evaluated(run, out)
    held = {each["name"] for each in report["sending"]["files"] if not each["may_send"]}
    assert held == {"sample_0_0009.nii.gz", "notes/.patients.csv", "copy.nii.gz"}
    assert report["conclusion"]["code"] == "copies"
    assert "copy.nii.gz is a copy of" in report["conclusion"]["text"]
    result.require(0, "Do not send this folder", *held)
    words = ("--synthetic", out, "--extractor=none", "--shareable", "--out", tmp_path / "shared")
    command("evaluate", run, *words).require(0, "Do not send this folder")
    for path in (tmp_path / "shared").glob("evaluation*"):
        assert not any(name in path.read_text() for name in (*held, "phantom_0"))


def test_anonymous_samples_name_no_patient_and_the_run_keeps_their_key(ward, tmp_path):
    run, out = shutil.copytree(ward / "mask", tmp_path / "run"), tmp_path / "out"
    masks = ward / "scans" / "labelsTr"
    words = ("sample", run, "--masks", masks, "--anonymous", "--out", out)
    command(*words).require(0, "6 volumes")
    command(*words).require(0, "6 were already done")
    for path in out.rglob("*"):
        assert "phantom_" not in path.name
        assert path.is_dir() or b"phantom_" not in path.read_bytes()
    key = json.loads((run / "anonymous-key.json").read_text())["inputs"]
    assert {f"{name}.nii.gz" for name in key} == {path.name for path in out.glob("*.nii.gz")}
    assert {files["mask"] for files in key.values()} == set(map(str, masks.iterdir()))
