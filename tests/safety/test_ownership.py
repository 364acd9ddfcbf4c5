"""A file that we did not write is never changed, and no patient is passed off as synthetic."""

import fcntl
import json
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from tests.support import runs, scans
from tests.support.forked import command, train

FIRST = "phantom_0000.nii.gz"


def sample(run, out, *options):
    return command("sample", run, "--out", out, "--steps=1", *options)


def as_version_1(out):
    for path in out.glob("records/*.json"):
        record = json.loads(path.read_text())
        kept = {key: record[key] for key in ("request", "trained_on")}
        path.write_text(json.dumps({"format_version": 1, **kept}))


@pytest.mark.parametrize("version", [1, 2])
def test_a_record_does_not_vouch_for_real_scans_of_its_name(trained, dataset, version):
    words = (
        trained("mask", "data.window=[-200,300]", "data.shape=[6,16,24]", "data.limit=1"),
        dataset,
        "--masks",
        shutil.copytree(dataset / "labelsTr", dataset.parent / "m"),
    )
    sample(*words).require(0)
    if version == 1:
        as_version_1(dataset)
    before = runs.contents(dataset)
    sample(*words).require(0, "2 were already done")
    for more in ((), ("--overwrite",)):
        sample(*words, "--format=nnunet", *more).require(2, "never replaced")
    assert {p: c for p, c in runs.contents(dataset).items() if p.name[0] != "."} == {
        p: c for p, c in before.items() if p.name[0] != "."
    }


def test_a_sample_is_mended_but_an_edited_one_and_a_users_picture_are_kept(
    trained, labelled, tmp_path
):
    words = (trained("mask"), tmp_path, "--masks", labelled / "labelsTr" / FIRST)
    (tmp_path / "montage_0.png").write_text("mine")
    sample(*words).require(0, "montage_0_2.png")
    labels = tmp_path / "labels" / FIRST
    written = labels.read_bytes()
    labels.unlink()
    assert "already done" not in sample(*words).require(0, "montage_0_2.png").output
    assert labels.read_bytes() == written
    (tmp_path / "records" / "phantom_0000.json").write_text("{")
    sample(*words).require(2, "--overwrite")
    sample(*words, "--overwrite").require(0)
    edited = nib.load(labels)
    nib.save(nib.Nifti1Image(0 * np.asarray(edited.dataobj), None, edited.header), labels)
    written = labels.read_bytes()
    sample(*words, "--overwrite").require(2, "has been changed")
    assert (labels.read_bytes(), (tmp_path / "montage_0.png").read_text()) == (written, "mine")


def test_a_second_job_on_one_out_is_refused(smoke_run, tmp_path):
    with (tmp_path / ".lock").open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        sample(smoke_run, tmp_path).require(2, "--out", "in use by another job")
    sample(smoke_run, tmp_path).require(0)
    assert not (tmp_path / ".lock").exists()


@pytest.mark.parametrize(
    "change", ['{"0": "CT", "1": "PET"}', '{"0": "SPECT"}', '{"0": "CT"}, "dataset": {}']
)
def test_a_dataset_that_nnunet_would_reject_is_refused(trained, dataset, change):
    path = dataset / "dataset.json"
    path.write_bytes(path.read_bytes().replace(b'{"0": "CT"}', change.encode()))
    before, masks = runs.contents(dataset), ("--masks", dataset / "labelsTr")
    sample(trained("mask"), dataset, *masks, "--count=2", "--format=nnunet").require(2, str(path))
    assert runs.contents(dataset) == before


def test_coarse_or_leaking_samples_are_refused_and_the_advice_works(trained, dataset, monkeypatch):
    monkeypatch.chdir(dataset.parent)
    words, before = ("--count=1", "--format=nnunet"), runs.contents(dataset)
    sample(trained("joint"), dataset, *words).require(2, "much larger than those of")
    refused = sample(trained("joint", "data.shape=[6,16,24]"), dataset, *words)
    refused.require(2, "a validation patient of every fold")
    assert runs.contents(dataset) == before
    command(*shlex.split(refused.output.rpartition("unet3d ")[2])).require(0)
    (run,) = Path("runs").iterdir()
    sample(run, dataset, *words).require(0, "1 in fold 0, 0 in fold 1")
    # A model that is fine-tuned on the other fold has seen both.
    train("tuned", f"train.init_from={run}", f"data.root={dataset}", "data.fold=1", "train.steps=1")
    sample("tuned", dataset, *words, "--seed=1").require(2, "every fold")


def test_a_merged_dataset_changes_in_its_count_alone_and_only_its_samples_are_judged(
    trained, dataset, tmp_path
):
    run = trained("mask", "data.window=[-200,300]", "data.shape=[6,16,24]", "data.limit=1")
    before = (dataset / "dataset.json").read_bytes()
    words = ("--masks", dataset / "labelsTr", "--count=2", "--format=nnunet")
    sample(run, dataset, *words).require(0, "clipped to the model's window, -200 to 300 HU")
    assert (dataset / "dataset.json").read_bytes() == before.replace(b'g": 2,', b'g": 6,')
    assert (dataset / "dataset.json.original").read_bytes() == before
    command("evaluate", run, "--synthetic", dataset, "--out", tmp_path).require(0, "2 scans in")
    report = json.loads((tmp_path / "evaluation.json").read_text())
    assert report["counts"]["synthetic"] == 4
    assert list(report["tissue_percent"]["real"]) == [
        *("air and lung, or fat", "soft tissue", "bone and contrast")
    ]


@pytest.mark.parametrize("name", ["split.json", "metrics.jsonl", "status.json", "model/a", ".lock"])
def test_a_run_folder_with_the_users_own_file_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"training": ["mine"]}')
    before = runs.contents(tmp_path)
    train(tmp_path).require(2, "run.dir", name.split("/")[0])
    assert runs.contents(tmp_path) == before


def test_an_experiment_in_its_own_run_folder_is_refused(labelled, tmp_path):
    config, page = tmp_path / "config.yaml", ("--html", tmp_path / "audit.html")
    command("audit", labelled, "--write-config", config, *page).require(0, "-m unet3d.train")
    assert "patient data" in (tmp_path / "audit.html").read_text()
    printed = command("train", "experiment=smoke", "--print-config").output
    for text in (config.read_text(), printed):
        config.write_text(text)
        words = (f"experiment={config}", f"run.dir={tmp_path}", "train.steps=1")
        command("train", *words).require(2, "is not a unet3d run")
        assert config.read_text() == text
    command("audit", labelled, "--write-config", config, "--overwrite", *page).require(2, "changed")


def test_a_runs_edited_config_and_the_users_files_in_it_are_kept(run):
    text = (run / "config.yaml").read_text() + "# My notes\n"
    (run / "config.yaml").write_text(text)
    mine = [runs.checkpoints(run)[0] / "notes.txt", run / "samples" / "step-00000011.png"]
    for path in mine:
        path.write_text("mine")
    train(run, "train.steps=11").require(0, "has been edited")
    assert [path.read_text() for path in mine] == ["mine"] * 2
    assert (run / "config-edited.yaml").read_text() == text


def test_phantoms_replace_only_phantoms(tmp_path):
    real = scans.save_scan(tmp_path / "imagesTr" / FIRST)
    before = real.read_bytes()
    command("phantom", "--out", tmp_path, "--count=1", "--overwrite").require(2, "never replaced")
    assert real.read_bytes() == before


def test_a_file_of_the_first_release_is_replaced_only_with_a_copy_kept(tmp_path):
    words = ("phantom", "--out", tmp_path, "--count=1", "--overwrite")
    command(*words, "--seed=1").require(0)
    before = (tmp_path / "labelsTr" / FIRST).read_bytes()
    (tmp_path / ".unet3d-files.jsonl").unlink()
    command(*words).require(0)
    assert (tmp_path / "labelsTr" / f".{FIRST}.replaced-1").read_bytes() == before


def test_reports_say_what_they_measured_and_none_is_lost(run):
    command("evaluate", run, "--count=1", "--steps=1").require(0)
    first = (run / "evaluation.json").read_bytes()
    command("evaluate", run, "--count=1", "--steps=2", "--seed=5", "--checkpoint=4").require(0)
    assert (run / "evaluation_2.json").read_bytes() == first
    settings = json.loads((run / "evaluation.json").read_text())["settings"]
    assert (settings["step"], settings["samples"]["seed"], settings["samples"]["steps"]) == (
        4,
        5,
        2,
    )
    assert "of step 4" in (run / "evaluation.html").read_text()
    (run / "evaluation.json").write_text("{}")
    command("evaluate", run).require(2, "has been changed")


def test_what_is_made_from_a_scan_says_so_and_is_always_withheld(trained, tmp_path):
    values, labels, affine = scans.scan(99)
    scan = scans.save(tmp_path / "unseen.nii.gz", values, affine)
    region = scans.save(tmp_path / "region.nii.gz", (labels == 6).astype(np.uint8), affine)
    words = ("--scans", scan, "--regions", region)
    for _ in range(2):  # The second time, from a record that called it synthetic.
        assert "already" not in sample(trained("none"), tmp_path / "a", *words).require(0).output
        record = json.loads((tmp_path / "a" / "records" / "unseen.json").read_text())
        header = nib.load(tmp_path / "a" / scan.name).header["descrip"].item()
        assert record["derived_from_patient"]
        assert header.startswith(b"PATIENT-DERIVED")
        as_version_1(tmp_path / "a")
    sample(trained("none"), tmp_path / "b", *words, "--withhold-copies").require(
        0, "1 were withheld"
    )
    assert not list((tmp_path / "b").rglob("*.nii.gz"))
