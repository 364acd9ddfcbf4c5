"""What the verbs do with a volume's origin."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest

from tests.support import scans
from tests.support.forked import command, train
from tests.support.runs import contents
from unet3d import VolumePipeline
from unet3d.data.formats.volumes import read_origin

BRIEF = ("train.steps=1", "train.preview_every=0")


def pictures(folder):
    page = (folder / "evaluation-shareable.html").read_text(encoding="utf-8")
    return re.findall(r'<img alt="([^"]+)"', page)


def as_ct(folder):
    """Give samples values that pass for CT, since the models have learnt nothing."""
    for seed, path in enumerate(sorted(folder.glob("*.nii.gz"))):
        image = nib.load(path)
        values = scans.scan(50 + seed, image.shape[::-1])[0]
        nib.save(nib.Nifti1Image(values, image.affine, image.header), path)


@pytest.fixture(scope="session")
def samples(ward, once):
    """Four labelled samples that owe nothing to a patient."""

    def make(folder):
        command("sample", ward / "joint", "--steps=1", "--out", folder).require(0)
        as_ct(folder)

    return once("samples with origins", make)


def test_a_real_series_in_a_samples_folder_stays_a_patients(ward, real_ct, tmp_path):
    words = ("sample", ward / "plain", "--count=1", "--steps=1", "--format=dicom")
    command(*words, "--out", tmp_path / "out").require(0)
    folder = tmp_path / "out" / "sample_0_0000"
    for file in sorted(folder.iterdir())[1:]:  # As a PACS names them.
        file.rename(file.with_name(str(pydicom.dcmread(file).SOPInstanceUID)))
    for number, file in enumerate(real_ct.glob("dicom/STS_019/**/*.dcm")):
        shutil.copyfile(file, folder / f"real_{number}.dcm")
    command("convert", folder, "--out", tmp_path / "set", "data.check_hu=false").require(0)
    found = {p.name[:7]: read_origin(p) for p in tmp_path.glob("set/images*/*")}
    assert {name: origin.voxels for name, origin in found.items()} == {
        "STS_019": "patient",
        "SYNTHET": "synthetic",
    }
    assert found["SYNTHET"].may_be_shown


@pytest.mark.parametrize(("model", "flag"), [("plain", "--scans"), ("denoiser", "--sources")])
def test_a_sample_through_a_second_model_is_synthetic_with_its_labels(
    ward, samples, tmp_path, model, flag
):
    words = ("sample", ward / model, flag, samples, "--steps=1")
    words += ("--strength=.1",) if model == "plain" else ()
    said = command(*words, "--out", tmp_path / "plain").require(0).output
    assert "patient" not in said
    for first in samples.glob("*.nii.gz"):
        origin = read_origin(tmp_path / "plain" / first.name)
        assert origin.may_be_shown
        assert origin.model != read_origin(first).model
        before, after = (nib.load(f / "labels" / first.name) for f in (samples, tmp_path / "plain"))
        assert np.asarray(before.dataobj).any()
        np.testing.assert_array_equal(after.dataobj, before.dataobj)
    command(*words, "--format=nnunet", "--out", tmp_path / "set").require(0)
    assert "bladder" in json.loads((tmp_path / "set" / "dataset.json").read_text())["labels"]


def test_samples_of_patients_masks_are_not_shown_even_without_their_records(
    ward, samples, tmp_path
):
    masks = ("sample", ward / "mask", "--steps=1", "--masks")
    command(*masks, ward / "scans/labelsTr", "--out", tmp_path / "patients").require(0, "contours")
    command(*masks, samples / "labels", "--out", tmp_path / "nobodys").require(0)
    for name, is_shown in {"patients": False, "nobodys": True}.items():
        shutil.rmtree(tmp_path / name / "records")
        words = ("--real", ward / "scans", "--synthetic", tmp_path / name, "--shareable")
        command("evaluate", *words, "--segmenter-steps=0", "--out", tmp_path).require(0)
        assert ("Synthetic" in pictures(tmp_path)) == is_shown
        assert "Real" not in pictures(tmp_path)


def test_samples_in_a_dataset_are_left_out_or_only_train(ward, samples, tmp_path):
    root = shutil.copytree(ward / "scans", tmp_path / "scans")
    for path in samples.glob("*.nii.gz"):
        shutil.copyfile(path, root / "imagesTr" / path.name)
    job = (*BRIEF, f"data.root={root}", "data.validation_fraction=0.5")
    train(tmp_path / "without", *job).require(0, "and 1 more", "data.include_samples=true")
    train(tmp_path / "with", *job, "data.include_samples=true").require(0, "4 of the training")
    without, having = (
        json.loads((tmp_path / n / "split.json").read_text()) for n in ("without", "with")
    )
    assert "sample" not in str([*without["training"], *without["validation"]])
    assert having["validation"] == without["validation"]
    assert sorted(having["samples"]) == sorted(path.name for path in samples.glob("*.nii.gz"))

    real = len(without["training"])
    command("export", tmp_path / "with", "--count=2", "--out", tmp_path / "model").require(0)
    card = (tmp_path / "model" / "README.md").read_text(encoding="utf-8")
    assert f"| {real} scans for training, and {9 - real} held out" in card
    assert "| 4 volumes that a model made" in card
    command("evaluate", tmp_path / "with", "--count=2").require(0)
    counts = json.loads((tmp_path / "with" / "evaluation.json").read_text())["counts"]
    assert (counts["training"], counts["held_out"]) == (real, 9 - real)

    # A run of an earlier release held samples out, and did not know of the key.
    held = having.pop("samples")[0]
    having["validation"][held] = having["training"].pop(held)
    (tmp_path / "with" / "split.json").write_text(json.dumps(having | {"format_version": 2}))
    config = tmp_path / "with" / "config.yaml"
    config.write_text(re.sub(r" *include_samples.*\n", "", config.read_text()))
    resumed = train(tmp_path / "with", *job, "train.steps=2")
    resumed.require(0, "Resuming", "1 of the run's held-out cases are samples", "3 of the training")


def test_a_models_history_passes_through_fine_tuning(ward, smoke_run, tmp_path):
    source = shutil.copytree(ward / "plain" / "model", tmp_path / "source")
    job = (*BRIEF, f"train.init_from={source}")
    train(tmp_path / "tuned", *job).require(0)
    shutil.rmtree(source)
    train(tmp_path / "tuned", *job, "train.steps=2").require(0, "Resuming")
    said = command("sample", tmp_path / "tuned", "--count=1", "--out", tmp_path / "out").require(0)
    assert "not on real scans" not in said.output
    train(tmp_path / "phantoms", *BRIEF, f"train.init_from={smoke_run}").require(0)
    histories = [
        VolumePipeline.from_pretrained(tmp_path / name).config["trained_on"]
        for name in ("tuned", "phantoms")
    ]
    assert histories == ["scans and phantoms", "phantoms"]


@pytest.mark.parametrize("version", [2, 3])
def test_withholding_removes_every_file_that_shows_a_sample(ward, tmp_path, version):
    scan = ward / "scans" / "imagesTr" / "phantom_0000.nii.gz"
    words = ("sample", ward / "plain", "--scans", scan, "--strength=.05", "--count=2")
    words += ("--out", tmp_path)
    command(*words, "--uncertainty").require(0)
    command(*words, "--format=dicom").require(0)
    assert len(list(tmp_path.glob("uncertainty/*"))) == len(list(tmp_path.glob("*_s00?"))) == 2
    for path in tmp_path.glob("records/*") if version == 2 else ():
        record = json.loads(path.read_text())
        del record["shown_in"], record["labels"]
        path.write_text(json.dumps(record | {"format_version": 2}))
    command(*words, "--withhold-copies", "--overwrite").require(0, "2 were withheld")
    left = {path.parent.name for path in tmp_path.rglob("[!.]*") if path.is_file()}
    assert left - {each.name for each in tmp_path.glob(".watchdog/*")} == {"records"}


def test_an_edited_picture_and_a_file_outside_the_folder_are_never_removed(ward, tmp_path):
    words = ("sample", ward / "plain", "--count=1", "--out", tmp_path / "out")
    command(*words, "--steps=1").require(0)
    montage, outside = tmp_path / "out" / "montage_0.png", tmp_path / "sample_0_0000.nii.gz"
    montage.write_bytes(b"annotated")
    shutil.copyfile(tmp_path / "out" / outside.name, outside)
    (path,) = tmp_path.glob("out/records/*")
    record = json.loads(path.read_text())
    record["files"][f"../{outside.name}"] = record["files"][outside.name]
    path.write_text(json.dumps(record))
    command(*words, "--steps=2", "--overwrite").require(0, "remove them yourself", "montage_0.png")
    assert montage.read_bytes() == b"annotated"
    assert outside.exists()


def test_an_input_is_not_removed_as_another_format_of_its_own_sample(ward, samples, tmp_path):
    folder = shutil.copytree(samples, tmp_path / "samples")
    before = contents(folder)
    words = ("--scans", folder, "--strength=.5", "--format=dicom", "--overwrite", "--out", folder)
    command("sample", ward / "plain", *words).require(2, "is an input")
    assert all(path.read_bytes() == before[path] for path in before if path.suffix == ".gz")


def test_a_series_whose_record_is_damaged_can_be_made_again(ward, tmp_path):
    words = (
        "sample",
        ward / "plain",
        "--count=1",
        "--steps=1",
        "--format=dicom",
        "--out",
        tmp_path,
    )
    command(*words).require(0)
    (tmp_path / "records" / "sample_0_0000.json").write_text("{")
    command(*words).require(2, "Pass --overwrite")
    command(*words, "--overwrite").require(0, "1 volumes")
