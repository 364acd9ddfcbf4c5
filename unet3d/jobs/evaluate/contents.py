"""Every file in a folder of samples, and the samples that it shows or belongs to."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from unet3d.data.formats.records import RECORDS, read_sample_record
from unet3d.evaluation.privacy.sending import FolderFile
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import LOCK
from unet3d.runtime.formats import NewerFormatError
from unet3d.runtime.ownership import LEDGER, Ledger, matches
from unet3d.structs import Case


def _files_of(path: Path) -> list[Path]:
    """A link to a folder counts as one file, which nothing vouches for."""
    if not path.is_dir():
        return [path]
    return sorted(each for each in path.rglob("*") if each.is_symlink() or not each.is_dir())


def _recorded(record_path: Path, cases: dict[Path, str]) -> Iterator[tuple[Path, str | None]]:
    """Yield a record, and each unchanged file that it lists, with the name of their sample."""
    folder, record = record_path.parent.parent, read_sample_record(record_path)
    own = [
        folder / name
        for name, sha in (record["files"] or {}).items()
        if matches(folder / name, sha)
    ]
    names = [cases[file] for path in own for file in _files_of(path) if file in cases]
    if not names:
        if record.get("withheld") and not any(
            map(record["request"].get, ("mask", "scan", "images"))
        ):
            yield record_path, None  # It holds neither voxels nor a file's name.
        return
    ledger = Ledger(folder, "sample")
    views = [folder / name for name in record["shown_in"] if ledger.may_write(folder / name)]
    for path in (record_path, *own, *views):
        for file in _files_of(path):
            yield file, names[0]


def folder_contents(folder: Path, samples: Sequence[Case]) -> list[FolderFile]:
    files = _files_of(folder)
    cases = {file: case.name for case in samples for file in case.slices or _files_of(case.image)}
    shown: dict[Path, set[str]] = {file: {name} for file, name in cases.items()}
    for case in samples:
        for file in _files_of(case.mask) if case.mask else ():
            shown.setdefault(file, set()).add(case.name)
    for path in files:
        if path.name in (LEDGER, LOCK) or path == folder / "dataset.json":
            shown[path] = set()
        elif path.parent.name == RECORDS:
            try:
                for file, name in _recorded(path, cases):
                    shown.setdefault(file, set()).update(filter(None, [name]))
            except NewerFormatError:
                raise
            except InputError:
                continue  # It is then a file that nothing vouches for.
    return [FolderFile(path.relative_to(folder).as_posix(), shown.get(path)) for path in files]
