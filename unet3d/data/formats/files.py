"""Which files hold a volume, and whether they can be opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unet3d.data.findings import EXPORT_AGAIN, UnusableError
from unet3d.data.formats import itk, nifti
from unet3d.runtime.permissions import note_input

_NIFTI = (".nii.gz", ".nii", ".hdr.gz", ".hdr")
_SUFFIXES = (*_NIFTI, *itk.SUFFIXES)


def stem_of(path: Path) -> str | None:
    """The name without its extension, or None if the file is not a volume by its name."""
    suffix = next((each for each in _SUFFIXES if path.name.lower().endswith(each)), None)
    return path.name[: -len(suffix)] if suffix else None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        fix = "Restore it or mend the link" if missing else "Check its permissions and its disk"
        found = f"cannot be read ({error.strerror or error})"
        raise UnusableError(
            "missing" if missing else "unreadable", error.filename or path, found, fix
        ) from None


def check_is_content(path: Path) -> None:
    path.stat()
    note_input(path)
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise UnusableError("unreadable", path, "is not a regular file", EXPORT_AGAIN)
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            found = "is a Git LFS pointer, not the file itself"
            raise UnusableError("lfs-pointer", path, found, "Run `git lfs pull`")


def files_of(path: Path) -> list[Path]:
    """The file, and the one that holds its voxels if that is another, or a series' files."""
    if path.is_dir() and stem_of(path) is None:
        from unet3d.data.formats.dicom.files import is_dicom  # pydicom is slow to import.

        if slices := [
            each for each in sorted(path.glob("[!.]*")) if each.is_file() and is_dicom(each)
        ]:
            return slices
    check_is_content(path)
    voxels = itk.voxel_file(path) if path.suffix.lower() in itk.SUFFIXES else nifti.voxel_file(path)
    if voxels == path:
        return [path]
    check_is_content(voxels)
    return [path, voxels]
