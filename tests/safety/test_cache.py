"""The cache is private, says where it is, and keeps nothing for ever."""

import os
import shutil
from pathlib import Path

import pytest

from tests.data.test_mask_shapes import LABELS, cohort_with
from tests.support.forked import command
from tests.support.scans import codes, save_scan, surveyed
from unet3d.data.preparation import cache, cache_folder, masks


@pytest.fixture
def folder(tmp_path):
    """The cache of `surveyed`, which is also that of data.cache_dir=tmp_path."""
    (tmp_path / "volumes").mkdir(0o755)
    (tmp_path / ".cache").symlink_to("volumes")
    return tmp_path / "volumes"


def end_the_job():
    cache_folder._opened.cache_clear()


def entry_of(root, index=0):
    save_scan(root / "a.nii", index)
    return Path(surveyed(root).cached["a.nii"].path)


def test_it_is_private_and_named_and_a_users_folder_keeps_its_mode(tmp_path, folder, capsys):
    entry = entry_of(tmp_path / "scans")
    assert capsys.readouterr().err.count(str(entry.parent)) == 1
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    end_the_job()
    (mine := folder / "mine.npy").touch()
    for path in (folder, mine, entry):
        path.chmod(0o755)
    surveyed(tmp_path / "scans")
    assert [path.stat().st_mode & 0o777 for path in (folder, mine, entry)] == [0o755, 0o755, 0o600]


def test_an_entry_goes_with_its_scan_but_not_while_a_job_uses_it(tmp_path, folder):
    gone, changed, kept = (entry_of(tmp_path / name, at) for at, name in enumerate("abc"))
    (latent := gone.with_suffix(".0a1b.npy")).touch()
    (mine := folder / "mine.npy").touch()
    shutil.rmtree(tmp_path / "a")
    save_scan(tmp_path / "b" / "a.nii", 5)
    clear = "cache", "--clear", f"data.cache_dir={tmp_path}"
    surveyed(tmp_path / "c")
    command(*clear).require(0, "Removed 0 entries", f"{folder} holds 3 entries", "running job")
    end_the_job()
    entry_of(tmp_path / "d", 3)
    assert [path.exists() for path in (gone, latent, changed, kept)] == [False, False, False, True]
    end_the_job()
    command(*clear).require(0, "Removed 2 entries", "holds 0 entries")
    assert list(folder.glob("[!.]*")) == [mine]


def test_older_entries_are_used_if_sound_and_dropped_if_idle(tmp_path, folder, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(masks, "_grid_conflict", lambda *given: None)
        earlier.setattr(cache_folder, "store_sources", lambda *given: None)
        assert codes(cohort_with(tmp_path / "halved", LABELS[::2, ::2])) == []
        cohort_with(tmp_path / "sound", LABELS)
        idle = entry_of(tmp_path / "idle")
    end_the_job()
    for file in folder.glob(f"{idle.stem}.*"):
        os.utime(file, (0, 0))
    (folder / ".lock-entries").unlink()
    assert codes(surveyed(tmp_path / "halved")) == ["mask-shape"]
    command("cache", "--clear", f"data.cache_dir={tmp_path}").require(0, "Removed 0 entries")
    end_the_job()
    monkeypatch.delattr(cache, "preprocess")
    assert len(surveyed(tmp_path / "sound").cached) == 1
    assert not idle.exists()
