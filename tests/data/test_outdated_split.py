"""A run that began with other readers goes on with its data as it reads today."""

import json
import shutil

import pytest

from tests.safety.test_data import QUICK, split_of
from tests.support import dicom
from tests.support.forked import command, train
from tests.support.scans import save_scan, surveyed
from unet3d.data.cohort.restore import cohort_changes, match_cases
from unet3d.data.cohort.stored import read_split
from unet3d.jobs.screening import known_patients
from unet3d.jobs.trained_run import TrainedRun

OTHER_DIGEST = "0" * 16
NOTICE = "now reads differently"


def store_version_1(run, training, validation):
    record = {"format_version": 1, "training": training, "validation": validation, "skipped": []}
    (run / "split.json").write_text(json.dumps(record))


def matched(root, training, validation):
    store_version_1(root.parent, training, validation)
    return match_cases(read_split(root.parent), surveyed(root))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "scans"


def test_a_series_that_was_on_both_sides_is_named_and_not_held_out(root):
    made = dicom.slices()
    dicom.save(root / "one", made[:4])
    dicom.save(root / "two", made[4:])
    uid = made[0].SeriesInstanceUID
    result = matched(root, {f"one/{uid}": OTHER_DIGEST}, {f"two/{uid}": OTHER_DIGEST})
    assert (list(result.split.training), result.split.validation) == ([uid], {})
    assert "no longer held out" in result.changes[0]


def test_the_phases_of_a_held_out_series_are_all_held_out(root):
    phases = [*dicom.slices(KVP=80), *dicom.slices(offset=50, first=9, KVP=140)]
    dicom.save(root / "a", phases)
    dicom.save(root / "b", other := dicom.slices(offset=20, patient="q"))
    held_out, trained = f"a/{phases[0].SeriesInstanceUID}", f"b/{other[0].SeriesInstanceUID}"
    result = matched(root, {trained: OTHER_DIGEST}, {held_out: OTHER_DIGEST})
    assert list(result.split.validation) == [f"{held_out}-1", f"{held_out}-2"]
    assert list(result.split.training) == [trained]


def test_a_file_that_the_user_changed_or_removed_is_still_reported(root):
    for index in range(3):
        save_scan(root / f"{index}.nii", index)
    digests = {name: case.digest for name, case in surveyed(root).cached.items()}
    save_scan(root / "1.nii", 7)
    (root / "2.nii").unlink()
    split = matched(root, digests, {}).split
    assert cohort_changes(split, surveyed(root)) == ["1.nii has changed", "2.nii is missing"]


@pytest.mark.slow
def test_a_run_that_parted_a_patient_keeps_its_split_and_says_so(root, tmp_path):
    for index, name in enumerate(("patient1_ed", "patient1_es", "patient2_ed")):
        save_scan(root / f"{name}.nii", index)
    run, words = tmp_path / "run", (f"data.root={root}", *QUICK)
    train(run, *words).require(0)
    cases = split_of(run)["training"] | split_of(run)["validation"]
    parted = {"validation": {"patient1_es.nii": cases.pop("patient1_es.nii")}, "training": cases}
    (run / "split.json").write_text(json.dumps(split_of(run) | parted))
    train(run, *words, "train.steps=2").require(0, "2 training", "on both sides of the split")
    assert split_of(run)["validation"] == parted["validation"]


def test_an_outdated_run_says_so_once_and_keeps_its_sides(root, tmp_path):
    run, words = tmp_path / "run", (f"data.root={dicom.export(root)}", *QUICK)
    train(run, *words).require(0)
    first = split_of(run)
    before = [dict.fromkeys(first[side], OTHER_DIGEST) for side in ("training", "validation")]
    assert all(before)
    store_version_1(run, *before)
    assert known_patients(TrainedRun(run)).is_complete
    sampled = command("sample", run, "--steps=1", "--out", tmp_path / "out")
    assert sampled.require(0).output.count(NOTICE) == 1
    assert train(run, *words, "train.steps=2").require(0).output.count(NOTICE) == 1
    assert split_of(run) == first
    assert NOTICE not in train(run, *words, "train.steps=3").require(0).output

    # A series of another modality was a case then, and is none now.
    mr = dicom.slices(series="mr", patient="P0")[0].SeriesInstanceUID
    store_version_1(run, before[0] | {f"P0/mr/{mr}": OTHER_DIGEST}, before[1])
    train(run, *words, "train.steps=4").require(0, f"P0/mr/{mr} is left out")
    assert not known_patients(TrainedRun(run)).is_complete

    (run / "split.json").write_text(json.dumps(first))
    shutil.rmtree(root / "P0" / "ct")
    dicom.save(root / "P0" / "ct", dicom.slices(offset=77, patient="P0"))
    train(run, *words, "train.steps=5").require(2, "has changed")
