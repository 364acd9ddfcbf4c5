"""Training uses the data that the user meant, or says why not."""

import json
import shutil

import numpy as np
import pytest

from tests.conditioning.test_training import assemble
from tests.safety.test_ownership import as_version_1
from tests.support import runs, scans
from tests.support.forked import command, train
from unet3d.config.load import load_config
from unet3d.data import vocabulary
from unet3d.data.layouts import decathlon
from unet3d.jobs.cohort import new_cohort, survey_data
from unet3d.runtime.heartbeat import Heartbeat

QUICK = ("train.steps=1", "train.validate_every=0", "train.preview_every=0")


def cohort_of(root, *overrides):
    config = load_config(["experiment=smoke", f"data.root={root}", *overrides])
    return new_cohort(config, survey_data(config, Heartbeat()))


def manifest(labelled, path, header, cells):
    images = sorted(labelled.glob("imagesTr/*"))
    path.write_text("\n".join([header, *(f"{a},{b}" for a, b in zip(images, cells, strict=False))]))
    return path


def split_of(run):
    return json.loads((run / "split.json").read_text())


def labelled_scans(root, change_affine=lambda affine: affine, labels=None, orientation=None):
    for index in range(2):
        values, own, affine = scans.scan(index)
        scans.save(root / "imagesTr" / f"{index}.nii", values, affine)
        mask = own if labels is None else labels
        scans.save(root / "labelsTr" / f"{index}.nii", mask, change_affine(affine), orientation)
    return root


@pytest.mark.parametrize(
    "wrong",
    [
        lambda affine: np.eye(4),
        lambda affine: affine + np.outer([30, 0, 0, 0], [0, 0, 0, 1]),
        lambda affine: affine + np.outer([9000, 0, 0, 0], [0, 0, 0, 1]),
        lambda affine: affine * [0.5, 0.5, 1, 1],
    ],
    ids=["identity", "origin", "far origin", "spacing"],
)
def test_a_mask_with_a_wrong_header_is_refused_or_taken_by_index(tmp_path, wrong):
    root = labelled_scans(tmp_path / "wrong", wrong)
    (finding, _) = scans.surveyed(root).errors
    assert (finding.code, finding.found.count(" mm from (")) == ("mask-grid", 2)
    right = labelled_scans(tmp_path / "right", orientation=scans.ORIENTATIONS[29])
    expected, by_index = cohort_of(right), cohort_of(root, "data.mask_alignment=index")
    assert expected.training[0].load_mask().any()
    np.testing.assert_array_equal(
        by_index.training[0].load_mask(), expected.training[0].load_mask()
    )


def test_a_mask_saved_with_its_axes_reversed_is_refused_or_taken_by_index(tmp_path):
    labels = scans.scan()[1]
    root = labelled_scans(tmp_path / "wrong", lambda affine: np.eye(4), labels.T)
    assert scans.codes(scans.surveyed(root)) == ["mask-grid"] * 2
    (expected,) = cohort_of(labelled_scans(tmp_path / "right", labels=labels)).training
    (found,) = cohort_of(root, "data.mask_alignment=index").training
    np.testing.assert_array_equal(found.load_mask(), expected.load_mask())
    speck = labelled_scans(
        tmp_path / "speck", lambda affine: affine * [0.1, 0.1, 0.1, 1], np.ones((4, 4, 4), np.uint8)
    )
    assert scans.codes(scans.surveyed(speck)) == ["empty-mask"] * 2


def test_a_run_that_began_on_such_masks_still_resumes(tmp_path):
    root = labelled_scans(tmp_path / "ds", lambda affine: affine * [0.9, 0.9, 1, 1])
    job = (tmp_path / "run", f"data.root={root}", *QUICK)
    train(*job).require(2, "data.mask_alignment=index")
    assert not (tmp_path / "run").exists()
    train(*job, "data.mask_alignment=world").require(0)
    train(*job, "train.steps=2").require(0, "Resuming")


def test_fine_tuning_keeps_the_parents_split_and_the_split_has_its_own_seed(smoke_run, tmp_path):
    def held_out(name, *overrides):
        train(tmp_path / name, *QUICK, *overrides).require(0)
        return set(split_of(tmp_path / name)["validation"])

    parents = set(split_of(smoke_run)["validation"])
    assert held_out("other", "seed=1") != parents
    assert held_out("tuned", "seed=1", f"train.init_from={smoke_run / 'model'}") == parents
    assert held_out("same", "seed=1", "data.split_seed=0") == parents


def test_a_limit_puts_no_patient_on_both_sides(labelled, tmp_path):
    path = manifest(labelled, tmp_path / "a.csv", "image,patient", "aabbccdd")
    cohort = cohort_of(path, "data.limit=3")
    patients = [
        {int(c.name[-11:-7]) // 2 for c in side} for side in (cohort.training, cohort.validation)
    ]
    assert (len(cohort.training), len(cohort.validation)) == (3, 4)
    assert not patients[0] & patients[1]


def test_usual_headings_are_read_and_others_are_named(labelled, tmp_path):
    cells = ["a,Train,1", "a,,2", "b,test,3", "b,,4", "c,val,5"]
    found = scans.surveyed(
        manifest(labelled, tmp_path / "a.csv", "image,patient_name,Set,Age", cells)
    )
    assert [(c.patient, c.split) for c in found.listing.cases][1:3] == [("a", None), ("b", "test")]
    assert [(f.code, "'Age'" in f.found) for f in found.findings] == [("unused-column", True)]
    both = manifest(labelled, tmp_path / "b.csv", "image,patient_name,patient_id", ["x,1", "y,1"])
    assert [case.patient for case in scans.surveyed(both).listing.cases] == ["1", "1"]
    other = manifest(labelled, tmp_path / "c.csv", "image,patient_name,MRN,subset", ["x,1,site0"])
    (note,) = scans.surveyed(other).findings
    assert (note.fatal, "'MRN', 'subset'" in note.found) == (False, True)


def test_the_start_lists_classes_and_a_resume_names_a_row_moved_to_test(labelled, tmp_path):
    cells = [*["arterial,train"] * 3, "arterial.,train", "phase 1,train", "phase 2,train"]
    path = manifest(labelled, tmp_path / "a.csv", "image,class,split", cells)
    job = (tmp_path / "run", f"data.root={path}", "condition=class", *QUICK)
    started = train(*job).require(0, "arterial (3), arterial. (1), phase 1 (1)")
    assert started.output.count("[class-twins]") == 1
    manifest(labelled, path, "image,class,split", ["arterial,test", *cells[1:]])
    train(*job, "train.steps=2").require(0, "phantom_0000.nii.gz is marked test")


@pytest.mark.parametrize(
    ("left", "right", "chosen"),
    [
        ("left_parotid", "right_parotid", None),
        ("Parotid_L", "Parotid_R", "Parotid_L"),
        ("Lt Parotid", "parotid rt", None),
        ("LeftLung", "lungright", None),
        ("rib_left_1", "rib_right_1", None),
        ("Rib_L_1", "Rib_R_1", None),
        ("PAROTIDL", "PAROTIDR", None),
        ("lh.hippocampus", "rh.hippocampus", None),
        ("label_1", "label_2", None),
        ("liver", "right_kidney", "liver"),
    ],
)
def test_a_flip_keeps_the_left_label_on_the_left(tmp_path, left, right, chosen):
    labels = np.zeros((48, 32, 12), np.uint8)
    labels[:12], labels[-12:] = 1, 2  # Width grows to the patient's right.
    root = labelled_scans(tmp_path / "ds", labels=labels)
    (root / "dataset.json").write_text(json.dumps({"labels": {left: 1, right: 2}}))
    job = (
        "condition=mask",
        "data.augment.flip_probability=1",
        f"data.labels={f'[{chosen}]' if chosen else 'null'}",
    )
    mask = assemble(root, *job)[1][range(1)].images["mask"]
    assert (mask[..., 0].unique().tolist(), mask[..., -1].unique().tolist()) == (
        [1],
        [0 if chosen else 2],
    )


def test_the_start_states_the_swaps_and_the_recipe_and_warns_of_a_mix(tmp_path):
    root = labelled_scans(tmp_path / "ds")
    names = {"lung_L": 1, "lung_R": 2, "left_femur": 3, "vertebra_L1": 4, "R1": 5}
    (root / "dataset.json").write_text(json.dumps({"labels": names}))
    train(tmp_path / "run", f"data.root={root}", "condition=mask", *QUICK).require(
        0,
        "No scan is flipped, since these keep to one side: left_femur",
        "adamw at 0.001 for 1 steps",
    )
    paired = (f"data.root={root}", "condition=mask", "data.labels=[lung_L]")
    train(tmp_path / "paired", *paired, *QUICK).require(0, "swaps lung_L and lung_R.")
    (tmp_path / "empty").mkdir()
    words = ("model=reference", "data=prostate", f"data.root={tmp_path / 'empty'}")
    refused = command("train", *words, f"run.dir={tmp_path / 'a' / 'b'}")
    refused.require(2, "gets the recipe of experiment=demo")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"air": 0, "background": 1, "b": 2}, ["background", "background_1", "b"]),
        ({"background": 0.0, "a": 1.0, "b": "2.0"}, ["background", "a", "b"]),
        ({"0.0": "background", "1.0": "a", "2": "a"}, ["background", "a", "a_2"]),
    ],
)
def test_labels_keep_their_values_and_names(tmp_path, written, expected):
    root = labelled_scans(tmp_path / "ds")
    (root / "dataset.json").write_text(json.dumps({"labels": written}))
    labels = cohort_of(root, "condition=mask").vocabulary.labels
    assert list(labels.items())[:3] == list(zip(expected, range(3), strict=True))


def lose_a_label_as_the_first_release_did():
    vocabulary.distinct_names = decathlon.distinct_names = dict


def test_a_run_that_had_lost_a_label_resumes_without_it(tmp_path):
    root = labelled_scans(tmp_path / "ds")
    (root / "dataset.json").write_text('{"labels": {"background": 1, "muscle": 2}}')
    job = (tmp_path / "run", f"data.root={root}", "condition=mask", *QUICK)
    train(*job, setup=lose_a_label_as_the_first_release_did).require(0)
    index = tmp_path / "run" / "model" / "model_index.json"
    before = json.loads(index.read_text())["vocabulary"]
    assert 0 not in before["labels"].values()
    train(*job, "train.steps=2").require(0, "Resuming")
    assert json.loads(index.read_text())["vocabulary"] == before


def test_many_warnings_of_one_kind_are_counted(tmp_path, capsys):
    root = labelled_scans(tmp_path / "ds")
    (root / "dataset.json").write_text("{}")
    for index in range(2, 10):
        scans.save_scan(root / "imagesTr" / f"{index}.nii", index)
    cohort_of(root)
    said = capsys.readouterr().err
    assert said.count("has no mask") == 1
    assert all(f"{index}.nii" in said for index in range(2, 10))


def test_a_label_without_a_number_is_named(tmp_path):
    root = labelled_scans(tmp_path / "ds")
    (root / "dataset.json").write_text('{"labels": {"fat": null, "region": [1, 2], "bone": 3}}')
    assert [each.found for each in scans.surveyed(root).findings] == [
        "gives the label 'fat' the value None",
        "names regions, which overlap. A model learns 1 (region_rest), 2 (region_rest_2), 3 (bone)",
        "holds labels that dataset.json does not declare: 4, 5, 6, 7, 8",
    ]


def test_a_relative_root_is_found_from_elsewhere_and_a_cut_scan_is_called_so(
    labelled, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(labelled, tmp_path / "a" / "scans").parent)
    train(tmp_path / "run", "data.root=scans", *QUICK).require(0)
    monkeypatch.chdir(tmp_path)
    command("evaluate", "run", "--count=1", "--steps=1").require(0)
    cut = tmp_path / "a/scans/imagesTr/phantom_0001.nii.gz"
    cut.write_bytes(cut.read_bytes()[:2000])
    resumed = train(tmp_path / "run", "data.root=a/scans", *QUICK).require(2, "[truncated]")
    assert "missing" not in resumed.output


def test_samples_of_another_run_are_refused_and_those_of_a_pruned_checkpoint_are_not(
    run, trained, tmp_path
):
    options = ("--count=1", "--steps=1")
    command("sample", trained("none"), "--out", tmp_path / "theirs", *options).require(0)
    command("evaluate", run, "--synthetic", tmp_path / "theirs").require(2, "another model")
    command("sample", run, "--checkpoint=4", "--out", tmp_path / "own", *options).require(0)
    shutil.rmtree(runs.checkpoints(run)[0])
    command("evaluate", run, "--synthetic", tmp_path / "own").require(0, "from other weights")
    as_version_1(tmp_path / "own")
    train(run, "train.steps=11").require(0)
    command("evaluate", run, "--synthetic", tmp_path / "own").require(0, "cannot tell")
