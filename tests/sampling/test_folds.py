import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from unet3d.data.formats.nifti import write_nifti
from unet3d.data.formats.volumes import read_volume
from unet3d.data.preparation.preprocess import digest_of
from unet3d.data.writers.base import TrainingScans
from unet3d.data.writers.folds import admit_generator, record_generator, sides_in_fold, write_folds
from unet3d.origin import SYNTHETIC
from unet3d.runtime.errors import InputError
from unet3d.runtime.ownership import checksum
from unet3d.structs import Volume

PATIENTS = {f"c{index}": f"p{index // 2}" for index in range(12)}


def admit(folder, *names, run="run", **more):
    unseen = admit_generator(folder, TrainingScans(run, names, gap=None, **more))
    record_generator(folder, run, unseen)


def add(folder, case, mask=None, is_sample=True, run="run"):
    voxels = np.frombuffer(case.ljust(64).encode(), np.uint8).reshape(1, 4, 4, 4)
    for path in (f"imagesTr/{case}_0000.nii.gz", f"labelsTr/{case}.nii.gz"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        mark = f"{SYNTHETIC} seed=0 index=0" * is_sample
        write_nifti(folder / path, Volume(voxels + ("images" in path), np.eye(4)), mark)
    if is_sample:
        source = mask and {"name": mask.name, "sha256": checksum(mask)}
        record = {"format_version": 2, "run": run, "request": {"mask": source}}
        (folder / "records").mkdir(exist_ok=True)
        (folder / "records" / f"{case}.json").write_text(json.dumps(record))


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "prepared"))
    folder = tmp_path / "Dataset001_A"
    for case in PATIENTS:
        add(folder, case, is_sample=False)
    origins = {case: {"patient": p, "source": f"pacs/{case}"} for case, p in PATIENTS.items()}
    own = {"unet3d": {"format_version": 1, "cases": origins}}
    (folder / "dataset.json").write_text(json.dumps(own))
    for case in PATIENTS:
        add(folder, f"{case}_s000", folder / f"labelsTr/{case}.nii.gz")
    add(folder, "free")
    add(folder, "renamed", shutil.copyfile(folder / "labelsTr/c3.nii.gz", tmp_path / "x.nii.gz"))
    add(folder, "grandchild", folder / "labelsTr/c8_s000.nii.gz")
    admit(folder)
    return folder


def test_no_sample_is_validated_on_or_trains_beside_its_patients_validation(dataset):
    said = "\n".join(write_folds(dataset))
    folds = json.loads((dataset / "splits_final.json").read_text())
    behind = {**PATIENTS, **{f"{case}_s000": patient for case, patient in PATIENTS.items()}}
    behind |= {"renamed": "p1", "grandchild": "p4", "free": None}
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(PATIENTS)
    assert len(folds) == 5
    for fold in folds:
        held = {behind[case] for case in fold["val"]}
        assert set(fold["train"]) == {case for case in behind if behind[case] not in held}
    assert "mv " not in said  # nnU-Net has no older copy.


def test_each_generators_samples_stay_out_of_the_folds_whose_patients_it_knows(dataset):
    admit(dataset, "pacs/c0", run="by name")
    admit(
        dataset,
        "x",
        run="renamed",
        digests=[digest_of(read_volume(dataset / "imagesTr/c4_0000.nii.gz"))],
    )
    add(dataset, "a", run="by name")
    admit(dataset, "a_0000.nii.gz", run="second hand", samples=["a_0000.nii.gz"])
    for name, run in {"b": "renamed", "c": "second hand", "d": "unknown"}.items():
        add(dataset, name, run=run)
    assert "1 samples are in no fold, such as d" in "\n".join(write_folds(dataset))
    for fold in json.loads((dataset / "splits_final.json").read_text()):
        known = {"a": "c1", "b": "c5", "c": "c1"}  # The other scan of each patient.
        allowed = {sample for sample, case in known.items() if case not in fold["val"]}
        assert {*"abcd"} & {*fold["train"]} == allowed


def test_a_generator_that_fits_no_fold_or_is_unknown_is_refused(dataset):
    with pytest.raises(InputError, match=r"every fold(.|\n)*data\.fold=0"):
        admit(dataset, *PATIENTS)
    with pytest.raises(InputError, match="patients are unknown"):
        admit_generator(dataset, TrainingScans())


@pytest.mark.parametrize("place", ["Dataset001_A", "prepared/Dataset001_A"])
def test_the_users_own_folds_are_added_to_and_never_changed(dataset, place):
    (own := dataset.parent / place / "splits_final.json").parent.mkdir(parents=True, exist_ok=True)
    own.write_text(text := json.dumps([{"train": [*PATIENTS][2:], "val": ["c0", "c1", "free"]}]))
    for _ in range(2):
        list(write_folds(dataset))
    (ours,) = set(dataset.glob("splits_final*.json")) - {own}
    (fold,) = json.loads(ours.read_text())
    assert (own.read_text(), fold["val"]) == (text, ["c0", "c1"])
    assert {"c2_s000", "free"} <= set(fold["train"])
    assert "c1_s000" not in fold["train"]


def test_only_samples_that_are_traced_to_training_patients_may_train_a_folds_generator(dataset):
    sides = sides_in_fold(dataset, 0)
    held_out = {name[:-12] for name, side in sides.items() if side == "validation"}
    samples = {name[:-12] for name in sides if "_s000" in name}
    assert samples == {f"{case}_s000" for case in PATIENTS.keys() - held_out}
    assert "free_0000.nii.gz" not in sides  # Its mark does not say whether it follows a patient.


def plan_as_nnunet_does(dataset, copy):
    """Its planner takes the dataset's folds, unless it has some. Those must then be the same."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if (own := dataset / copy.name).exists() and not copy.exists():
        shutil.copy(own, copy)
    assert not own.exists() or json.loads(own.read_text()) == json.loads(copy.read_text())


def plan_with_nnunet(dataset, copy):
    description = json.loads((dataset / "dataset.json").read_text())
    description |= {"channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    description |= {"labels": {"background": 0, "a": 32}}
    description["numTraining"] = len(list(dataset.glob("labelsTr/*")))
    (dataset / "dataset.json").write_text(json.dumps(description))
    folders = {"nnUNet_raw": str(dataset.parent), "nnUNet_results": str(dataset.parent / "results")}
    words = ["nnUNetv2_plan_and_preprocess", "-d", "1", "--no_pp", "-npfp", "1"]
    subprocess.run(words, env=os.environ | folders, check=True)


WITH_NNUNET = pytest.param(
    plan_with_nnunet,
    marks=[
        pytest.mark.slow,
        pytest.mark.skipif(
            not shutil.which("nnUNetv2_plan_and_preprocess"), reason="needs nnU-Net"
        ),
    ],
)


@pytest.mark.parametrize("plan", [plan_as_nnunet_does, WITH_NNUNET])
@pytest.mark.parametrize("place", [None, "Dataset001_A", "prepared/Dataset001_A"])
def test_our_advice_lets_nnunet_plan_again_after_more_samples(dataset, monkeypatch, place, plan):
    copy = dataset.parent / "prepared" / dataset.name / "splits_final.json"
    text = json.dumps([{"train": [*PATIENTS][2:], "val": ["c0", "c1"]}])
    if place:
        (own := dataset.parent / place / copy.name).parent.mkdir(parents=True, exist_ok=True)
        own.write_text(text)
    for name in ("first", "second"):
        add(dataset, name)
        with monkeypatch.context() as patched:
            if name == "second":  # As in a shell that is not set up for nnU-Net.
                patched.delenv("nnUNet_preprocessed")
            (advice,) = (line for line in write_folds(dataset) if "when it plans" in line)
        subprocess.run(["bash", "-ec", advice.partition("\n")[2]], check=True)
        plan(dataset, copy)
        folds = json.loads(copy.read_text())
        assert all(name in fold["train"] for fold in folds)
        assert [fold["val"] for fold in folds] == [["c0", "c1"]] if place else len(folds) == 5
    if place:
        assert text in [path.read_text() for path in own.parent.glob("splits_final*")]
