"""Every verb that writes, under a kill, a full disk and a second job, and then once more."""

import errno
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from tests.support.forked import SMOKE, command
from tests.support.limbs import write_limbs
from tests.support.runs import contents
from tests.support.studies import cases_of, write_sides
from unet3d.runtime import outputs
from unet3d.runtime.atomic import is_partial
from unet3d.runtime.folders import FolderLock


def at_rename(out, count, strike):
    """Strike as the job is about to put its `count`-th file in place."""
    rename, renamed = Path.replace, []

    def replace(path, target):
        if out in Path(target).parents and Path(target).name != "status.json":
            renamed.append(target)
            if len(renamed) >= count:
                strike()
        return rename(path, target)

    Path.replace = replace


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def be_impatient():
    outputs.PATIENCE_SECONDS = 0


def result_of_a_reading(out, folder):
    command("reading", *write_sides(folder), "--out", out).require(0)
    rows = [f"{each['case']},{each['volume']},real,3" for each in cases_of(out)]
    (folder / "a.csv").write_text("\n".join(["case,volume,answer,confidence", *rows]))
    return "reading", out, "--answers", folder / "a.csv"


def utility(out, folder):
    seen, unseen = write_limbs(folder / "a", (0, 1)), write_limbs(folder / "b", (7, 8))
    small = "data.labels=[tumour]", "--steps=1", "--seeds=2", "--voxel=6", "--patch=8"
    return "utility", seen, "--test", unseen, *small, "--out", out


# Each verb's file that is written last.
VERBS = {
    "train": "model/model_index.json",
    "sample": "montage_0.png",
    "export": "model_index.json",
    "convert": "dataset.json",
    "phantom": "imagesTr/phantom_0001.nii.gz",
    "anomaly": "scores.json",
    "evaluate": "evaluation.json",
    "audit": "audit.html",
    "reading": "key.json",
    "reading's result": "result.html",
    "utility": "utility.json",
}


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_survives_a_kill_a_full_disk_and_a_second_job(verb, smoke_run, labelled, tmp_path):
    out, scan = tmp_path / "out", labelled / "imagesTr" / "phantom_0000.nii.gz"
    brief = "train.steps=1", "train.preview_every=0", "train.validate_every=0"
    few = "--count=1", "--steps=1", "--out", out
    words = {
        "train": lambda: ("train", *SMOKE, *brief, f"run.dir={out}"),
        "sample": lambda: ("sample", smoke_run, "--format=dicom", *few),
        "export": lambda: ("export", smoke_run, "--no-evaluation", "--out", out),
        "convert": lambda: ("convert", labelled, "--out", out),
        "phantom": lambda: ("phantom", "--count=2", "--shape", 4, 8, 8, "--out", out),
        "anomaly": lambda: ("anomaly", smoke_run, "--scans", scan, "--out", out),
        "evaluate": lambda: ("evaluate", "--real", scan, "--synthetic", scan, "--out", out),
        "audit": lambda: ("audit", scan, "--html", out / "audit.html"),
        "reading": lambda: ("reading", *write_sides(tmp_path), "--out", out),
        "reading's result": lambda: result_of_a_reading(out, tmp_path),
        "utility": lambda: utility(out, tmp_path),
    }[verb]()
    count = {"audit": 1, "export": 4, "convert": 3, "phantom": 4}.get(verb, 2)

    command(*words, setup=partial(at_rename, out, count, kill)).require(-signal.SIGKILL)
    assert any(map(is_partial, out.rglob("*")))
    command(*words, setup=partial(at_rename, out, 1, fill_the_disk)).require(6, "No space left")
    with FolderLock(out, "--out"), FolderLock(out, "--out", outputs.REPORTS_LOCK):
        before = sorted(out.rglob("*"))  # Reading a lock's file here would release it.
        command(*words, setup=be_impatient).require(2, "in use by another job")
        assert sorted(out.rglob("*")) == before
    command(*words).require(0)
    assert (out / VERBS[verb]).is_file()
    assert not any(map(is_partial, out.rglob("*")))


def write_during_the_export(path):
    from unet3d.jobs.export import job

    card = job.model_card
    job.model_card = lambda *given: path.write_text("mine") and card(*given)


def limit_files_to_20_kb():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_an_export_replaces_nothing_that_appears_meanwhile(smoke_run, tmp_path):
    out = tmp_path / "out"
    words = "export", smoke_run, "--no-evaluation", "--out", out
    command(*words, setup=limit_files_to_20_kb).require(6, "File too large")
    assert not out.exists()
    command(*words, setup=partial(write_during_the_export, out / "README.md")).require(2, "README")
    assert contents(out) == {out / "README.md": b"mine"}
    shutil.rmtree(out)
    command(*words, "--license", "lab-terms-1.0").require(0, "calls it `other`")
    assert "license: other\nlicense_name: lab-terms-1.0\n" in (out / "README.md").read_text()
    assert json.loads((out / "model_index.json").read_text())["step"]
    assert not list(out.glob(".*"))


def test_a_report_leaves_the_work_of_a_running_job_alone(tmp_path):
    with outputs.claim_folder(tmp_path, "run.dir") as training:
        board, checkpoint = training.new_board(), tmp_path / ".partial-0123456789ab"
        checkpoint.touch()
        with outputs.claim_files(tmp_path, "--out", ["evaluation.html"]):
            pass
        assert (board.exists(), checkpoint.exists()) == (True, True)
    (mine := tmp_path / ".partial-notes.txt").touch()
    outputs.claim_folder(tmp_path, "--out").release()
    assert list(tmp_path.iterdir()) == [mine]
