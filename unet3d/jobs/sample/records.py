"""Each sample's record, which says whether it is done and lists every file that shows it."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unet3d.data.formats.records import RECORD_VERSION, RECORDS, read_sample_record
from unet3d.data.formats.volumes import read_origin
from unet3d.data.sample import Sample
from unet3d.data.writers.base import LABEL_ROLES, Writer
from unet3d.data.writers.nifti import NiftiWriter
from unet3d.data.writers.nnunet import NnunetWriter
from unet3d.jobs.sample.gate import COPY
from unet3d.jobs.sample.requests import SampleRequest
from unet3d.runtime.atomic import atomic_file, remove_folder
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import NewerFormatError, write_record
from unet3d.runtime.ownership import Ledger, checksum, is_taken, keep_copy, matches
from unet3d.structs import Vocabulary

Record = dict[str, Any]


def _changed_settings(stored: Record, settings: Record) -> list[str]:
    return [key for key in settings if stored.get("request", {}).get(key) != settings[key]]


def _is_to_replace(stored: Record) -> bool:
    """Whether it is marked wrongly, or was withheld as a copy and gets another try."""
    is_copy = stored["screen"]["result"] == COPY and stored.get("withheld", False)
    return stored["is_mismarked"] or is_copy


@dataclass(frozen=True)
class SampleRecords:
    """A record is written before the files that it lists appear.

    Its `files` are the sample's own, in every format, with their checksums. Its `shown_in` are the
    pictures and maps that it shares with other samples, whose checksums are in the `ledger`.
    """

    writer: Writer

    @property
    def folder(self) -> Path:
        return self.writer.folder

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.folder, "sample")

    def paths(self, request: SampleRequest) -> dict[str, Path]:
        paths = self.writer.paths(request.stem, request.suffix)
        if request.has_labels:
            return paths
        return {role: path for role, path in paths.items() if role not in LABEL_ROLES}

    def subfolders(self, request: SampleRequest) -> set[Path]:
        """Return the folders that the writer fills."""
        return {path.parent for path in self.writer.paths(request.stem, request.suffix).values()}

    def scan_path(self, request: SampleRequest) -> Path:
        return next(iter(self.paths(request).values()))

    def _record_path(self, request: SampleRequest) -> Path:
        return self.folder / RECORDS / f"{request.stem}.json"

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _listed(self, names: Iterable[object]) -> list[Path]:
        """Turn a record's names into paths. No record can point outside its folder."""
        paths = (Path(str(name)) for name in names)
        return [self.folder / p for p in paths if not (p.is_absolute() or ".." in p.parts)]

    def _present(self, request: SampleRequest, stored: Record) -> list[Path]:
        """Return whatever has this job's names for the sample, and the sample in other formats."""
        wanted = list(self.writer.paths(request.stem, request.suffix).values())
        checksums = stored.get("files") or {}
        others = self._listed(checksums)
        for kind in (NiftiWriter, NnunetWriter):  # The record may be lost, or list no files.
            others += kind(self.folder, Vocabulary()).paths(request.stem, request.suffix).values()
        elsewhere = [
            path
            for path in dict.fromkeys(others)
            if path not in wanted and path.exists()
            if read_origin(path).is_sample or matches(path, checksums.get(self._name(path)))
        ]
        return [*filter(is_taken, wanted), *elsewhere]

    def _read(self, request: SampleRequest, overwrite: bool) -> Record:
        path = self._record_path(request)
        try:
            return read_sample_record(path) if is_taken(path) else {}
        except NewerFormatError:
            raise
        except InputError:
            if not any(read_origin(file).is_sample for file in self._present(request, {})):
                fix = "Move it, or choose another --out"
            elif overwrite:
                return {"request": {}}  # The headers then say which files are ours.
            else:
                fix = "Pass --overwrite to make its sample again"
            raise InputError(f"{path} is damaged, or is not a sample's record. {fix}.") from None

    def _require_ours(self, path: Path, stored: Record) -> None:
        checksums, name = stored.get("files"), self._name(path)
        if checksums is not None:
            if matches(path, checksums.get(name)):
                return
            if name in checksums:
                raise InputError(
                    f"{path} has been changed since it was sampled, so it is never replaced. Move "
                    "it away to have it written again, or choose another --out."
                )
        elif stored:  # Without checksums, the file's header must bear the record out.
            origin, request = read_origin(path), stored["request"]
            recorded = (str(request.get("seed")), request.get("index"))
            if origin.is_sample and (not request or (origin.seed, origin.index) == recorded):
                return
        raise InputError(
            f"{path} exists and has no record, so it may be a real scan and is never replaced. "
            "Choose another --out, or names of their own with --count 2."
        )

    def is_done(self, request: SampleRequest, settings: Record, overwrite: bool) -> bool:
        """Raise an error if the sample's place is taken by something else."""
        stored = self._read(request, overwrite)
        present, changed = self._present(request, stored), _changed_settings(stored, settings)
        for path in present:
            self._require_ours(path, stored)
        if present and changed and not overwrite:
            raise InputError(
                f"{present[0]} exists and was made with another {', '.join(changed)}. Choose "
                "another --out, or pass --overwrite."
            )
        if changed or overwrite or _is_to_replace(stored):
            return False
        return bool(stored.get("withheld")) or set(self.paths(request).values()) <= set(present)

    def stored(self, request: SampleRequest) -> Record:
        return self._read(request, overwrite=False)

    def outdated_views(self, request: SampleRequest, settings: Record) -> list[Path]:
        """Return the pictures and maps that show the sample which these settings will replace."""
        stored = self._read(request, overwrite=True)
        if not (_changed_settings(stored, settings) or _is_to_replace(stored)):
            return []
        return [path for path in self._listed(stored.get("shown_in", ())) if path.exists()]

    def note_shown(self, request: SampleRequest, paths: Iterable[Path]) -> None:
        """Add pictures or maps to a sample's record. Call it before they are written."""
        stored = self.stored(request)
        shown_in = list(dict.fromkeys([*stored["shown_in"], *map(self._name, paths)]))
        if shown_in != stored["shown_in"]:
            self.amend(request, {"shown_in": shown_in})

    def amend(self, request: SampleRequest, fields: Record) -> None:
        write_record(self._record_path(request), RECORD_VERSION, self.stored(request) | fields)

    def write(self, request: SampleRequest, sample: Sample | None, record: Record) -> None:
        """A record that says `withheld` needs no sample, and removes the files that it had."""
        stored = self._read(request, overwrite=True)
        paths = {} if record.get("withheld") else self.paths(request)
        # The same sample in a further format keeps the files that it has.
        is_same = bool(paths) and not _changed_settings(stored, record["request"])
        files = dict(stored.get("files") or {}) if is_same else {}
        for path in self._present(request, stored):
            self._require_ours(path, stored)  # Again, since sampling can take hours.
            if path in paths.values() or self._name(path) not in files:
                if stored.get("files") is None:
                    copy = keep_copy(path)
                    if not paths:
                        say(f"Warning: {path} may hold your edits, so {copy} is kept. Remove it.")
                if path.is_dir():
                    remove_folder(path)
                else:
                    path.unlink()
        for path in (*paths.values(), self._record_path(request)):
            path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as appearing:  # The scan is entered first, and so appears last.
            partials = {k: appearing.enter_context(atomic_file(path)) for k, path in paths.items()}
            if partials and sample is not None:
                self.writer.write(partials, sample)
            files |= {self._name(paths[role]): checksum(file) for role, file in partials.items()}
            record = record | {"files": files, "shown_in": stored["shown_in"] if is_same else []}
            write_record(self._record_path(request), RECORD_VERSION, record)

    def require_room(self, requests: Sequence[SampleRequest]) -> None:
        """Refuse to write over an input, or to remove one as another format of the same sample."""
        files = {path for request in requests for path in request.files.values()}
        inputs = {path.resolve() for path in files}
        for request in requests if inputs else ():
            wanted = self.writer.paths(request.stem, request.suffix).values()
            for path in (*wanted, *self._present(request, self._read(request, overwrite=True))):
                if path.resolve() in inputs:
                    raise InputError(
                        f"{path} is an input, which is never replaced. Choose another --out, or "
                        "give the samples names of their own with --count 2."
                    )
