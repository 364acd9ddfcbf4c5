"""What a verb writes is no more readable than what it read."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.forked import SMOKE, command
from tests.support.limbs import write_limbs
from tests.support.scans import save_dicom, scan, surveyed
from tests.support.studies import cases_of, write_sides
from unet3d.runtime.atomic import write_text
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.permissions import note_input, private_outputs

BRIEF = *SMOKE, "train.steps=1", "train.preview_every=0", "train.validate_every=0"


@pytest.fixture
def public():
    """A folder that everybody can enter, which pytest's own are not."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(umask)


def usual_umask():
    os.umask(0o022)


def run(*words):
    command(*words, setup=usual_umask).require(0)


def granted(*paths):
    """Return all that the group and others may do with any of these."""
    modes = {path.stat().st_mode & 0o077 for path in paths}
    return sum(bit for bit in (1, 2, 4, 8, 16, 32) if any(mode & bit for mode in modes))


def open_up(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "is_other_group", "expected"),
    [
        (0o755, 0o644, False, 0o055),
        (0o711, 0o644, False, 0o055),
        (0o700, 0o644, False, 0),
        (0o755, 0o600, False, 0),
        (0o750, 0o644, False, 0o050),
        (0o755, 0o640, False, 0o050),
        (0o755, 0o640, True, 0),
    ],
)
def test_the_file_its_folders_and_its_group_count(
    public, folder_mode, file_mode, is_other_group, expected
):
    (file := public / "above" / "scans" / "a.nii").parent.mkdir(parents=True)
    file.touch(file_mode)
    (public / "above").chmod(folder_mode)
    (link := public / "link.nii").symlink_to(file)
    if is_other_group:
        others = {1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
        os.chown(file, -1, others.pop() if others else pytest.skip("needs a second group"))
    out = public / "out"
    with private_outputs(), claim_folder(out, "--out"):
        write_text(out / "before", "")
        note_input(link)
        (out / "after").touch()
    assert granted(out) == expected
    assert granted(out / "before") == granted(out / "after") == expected & 0o044
    assert (granted(public), os.umask(0o022)) == (0o055, 0o022)


def test_one_private_slice_counts_with_a_cold_and_a_warm_cache(public):
    values, _, affine = scan()
    save_dicom(public / "scans", values, affine)[5].chmod(0o600)
    for _ in range(2):
        with private_outputs():
            surveyed(public / "scans")
            assert os.umask(0o022) == 0o077


def test_a_run_and_what_is_made_from_it_become_private_with_its_scans(public):
    write_sides(public)
    scans, out = public / "patients", public / "run"
    train = "train", *BRIEF, f"data.root={scans}", f"run.dir={out}"
    run(*train)
    assert granted(out / "split.json", *out.rglob("*.safetensors")) == 0o044
    next(scans.iterdir()).chmod(0o600)
    run(*train, "train.steps=2")
    assert granted(*out.rglob("[!.]*")) == 0
    run("export", out, "--no-evaluation", "--out", public / "export")
    assert granted(public / "export", *public.glob("export/**/*")) == 0


@pytest.mark.parametrize(
    "verb", ["audit", "convert", "evaluate", "reading", "anomaly", "sample", "utility"]
)
def test_each_verb_writes_privately_into_a_users_folder(verb, public, smoke_run):
    sides, out = write_sides(public), public / "out"
    model = open_up(shutil.copytree(smoke_run / "model", public / "model"))
    private = public / "patients" / "secret0.nii.gz"
    seen, unseen = write_limbs(public / "a", (0, 1)), write_limbs(public / "b", (7, 8))
    for file in (private, next(seen.glob("imagesTr/*"))):
        file.chmod(0o600)
    small = "data.labels=[tumour]", "--steps=1", "--seeds=2", "--voxel=6", "--patch=8"
    words = {
        "audit": (private.parent, "--html", out / "audit.html"),
        "convert": (seen, "--out", out),
        "evaluate": (
            "--real",
            private,
            "--synthetic",
            public / "made" / "secret1.nii.gz",
            "--extractor=none",
            "--out",
            out,
        ),
        "reading": (*sides, "--out", out),
        "anomaly": (model, "--scans", private, "--out", out),
        "sample": (model, "--scans", private, "--strength=0.5", "--steps=2", "--out", out),
        "utility": (seen, "--test", unseen, *small, "--out", out),
    }
    out.mkdir()
    run(verb, *words[verb])
    if verb == "reading":
        rows = [f"{each['case']},{each['volume']},real,3" for each in cases_of(out)]
        (public / "a.csv").write_text("\n".join(["case,volume,answer,confidence", *rows]))
        run("reading", out, "--answers", public / "a.csv")
    assert list(out.glob("[!.]*"))
    assert (granted(out), granted(*out.rglob("*"))) == (0o055, 0)
