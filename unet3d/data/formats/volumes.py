"""Read a volume and its origin from any supported file. A bad file raises `UnusableError`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unet3d.data.findings import UNPLACED, UnusableError
from unet3d.data.formats import itk, nifti
from unet3d.data.formats.files import files_of, reading, stem_of
from unet3d.data.formats.records import record_of
from unet3d.origin import Origin
from unet3d.runtime.permissions import note_input
from unet3d.runtime.upgrades import upgrade_origin
from unet3d.structs import SCAN, Case, Volume


def read_mark(path: Path, slices: Sequence[Path] = ()) -> str:
    """Return the mark in the header of a file, or in that of each of a DICOM series' `slices`.

    A file that cannot be read has none, and any other text is dropped, as it may name a patient.
    """
    mark = ""
    with suppress(UnusableError, OSError):
        if stem_of(path) and not slices:
            mark = nifti.read_descrip(path)
        else:
            from unet3d.data.formats.dicom import files  # pydicom is slow to import.

            if slices or path.is_dir() or files.is_dicom(path):
                mark = files.shared_comment(slices or files_of(path))
    return mark if Origin.from_mark(mark).is_generated else ""


def origin_from(mark: str, path: Path) -> Origin:
    return upgrade_origin(mark, lambda: record_of(path))


def read_origin(path: Path, slices: Sequence[Path] = ()) -> Origin:
    return origin_from(read_mark(path, slices), path)


def read_volume(path: Path, trust: str = "auto", component: int | None = None) -> Volume:
    """Return the stored values, scaled as the file says, on the file's own axes."""
    with reading(path):
        files = files_of(path)
        if path.is_dir():
            return read_scan(Case(path.name, path, tuple(files)))
        if path.suffix.lower() in itk.SUFFIXES:
            volume = itk.read_file(path, is_placed=trust != UNPLACED)
        else:
            volume = nifti.read_nifti(path, trust, component)
    return replace(volume, origin=read_origin(path))


def read_scan(case: Case, trust: str = "auto") -> Volume:
    if not case.slices:
        return read_volume(case.image, trust, case.components.get(SCAN))
    from unet3d.data.formats.dicom import series  # pydicom is slow to import.

    note_input(*case.slices)
    with reading(case.image):
        volume = series.read_series(case.slices, case.frames)
    return replace(volume, origin=read_origin(case.image, case.slices))
