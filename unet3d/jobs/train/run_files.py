"""Whether a folder is a run of ours, and the records that a run begins with."""

import json
from contextlib import suppress
from pathlib import Path

from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.folders import checkpoint_steps
from unet3d.runtime.ownership import Ledger, is_taken
from unet3d.runtime.permissions import note_output

_WRITTEN = (
    *("config.yaml", "split.json", "metrics.jsonl", "status.json"),
    *("checkpoints", "model", "samples", "tensorboard"),
)


def _is_record(path: Path, *keys: str) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return set(json.loads(path.read_bytes())) >= {"format_version", *keys}
    return False


def _holds_a_run(folder: Path) -> bool:
    has_split = _is_record(folder / "split.json", "training", "validation", "skipped")
    return has_split or bool(checkpoint_steps(folder))


def _ledger(folder: Path) -> Ledger:
    return Ledger(folder, "train", lambda path: _holds_a_run(folder))


def require_run_or_room(folder: Path) -> None:
    """Refuse a folder in which training would replace what it did not write."""
    if _ledger(folder).checksums(folder / "config.yaml") or _holds_a_run(folder):
        return
    taken = [
        path
        for path in filter(is_taken, map(folder.joinpath, _WRITTEN))
        if not (path.is_dir() and not any(path.iterdir()) and not path.suffix)
        and not (path.name == "status.json" and _is_record(path, "state", "exit_status", "message"))
    ]
    if taken:
        raise InputError(
            f"run.dir: {folder} is not a unet3d run, and training would replace these:\n"
            f"{bullet_list(list(map(str, taken)))}\n"
            f"Choose another run.dir, such as {folder / 'run'}."
        )


def note_run_files(folder: Path) -> None:
    """What an earlier job wrote becomes as private as the scans too."""
    if _holds_a_run(folder):
        note_output(folder, folder / "fit", *map(folder.joinpath, _WRITTEN))


def write_run_file(path: Path, text: str) -> None:
    """One that the user has edited is kept under another name."""
    ledger = _ledger(path.parent)
    if not ledger.may_write(path):
        kept = path.rename(ledger.spare_name(path.with_stem(f"{path.stem}-edited"), False))
        say(f"Warning: {path} has been edited. It is now {kept.name}.")
    ledger.write_text(path, text)
