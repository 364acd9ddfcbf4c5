"""DICOM series: tell them apart, order their slices by position, and check the gaps."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.data.findings import EXPORT_AGAIN, UnusableError, check_dimensions, no_orientation
from unet3d.data.formats import itk
from unet3d.structs import Volume

_CODEC = "GDCMImageIO"
_SUFFIXES = (".dcm", ".dicom", ".ima")
# Storage classes that hold no scan: directories, radiotherapy objects, reports, presentation
# states, raw data and segmentations, screenshots, and documents.
_NO_SCAN = re.compile(rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(481|88|11|66|7|104))(?!\d)")
_GAP_TOLERANCE = 0.1


def is_slice(path: Path) -> bool:
    """Exports often have no extension, so look inside."""
    named = path.suffix.lower() in _SUFFIXES
    try:
        if not path.is_file():
            return named
        with path.open("rb") as file:
            start = file.read(260)  # Far enough for the file's own storage class.
    except OSError:
        return named
    return (named or start[128:132] == b"DICM") and not _NO_SCAN.search(start)


def _numbers(header: dict[str, Any], tag: str, count: int) -> np.ndarray | None:
    try:
        values = np.array([float(part) for part in header.get(tag, "").split("\\")])
    except ValueError:
        return None
    return values if len(values) == count and np.isfinite(values).all() else None


def find_series(folder: Path, files: Sequence[Path]) -> list[dict[str, Any]]:
    """Return each series' `uid`, `patient` and file `names`, in a stable order."""
    groups: dict[tuple[str, bool], dict[str, Any]] = defaultdict(lambda: {"names": []})
    for file, header in zip(files, itk.read_headers(folder, files, _CODEC), strict=True):
        if "error" in header:
            # It may be a series' first or last slice, whose loss would leave no gap to notice.
            found = f"is damaged ({header['error'][:200]}), so its folder cannot be read whole"
            raise UnusableError("unreadable", file, found, f"{EXPORT_AGAIN}, or remove it")
        uid, is_scout = header.get("series", ""), "LOCALIZER" in header.get("kind", "")
        group = groups[uid, is_scout]
        group.update(uid=uid + "-scout" * is_scout, patient=header.get("patient"))
        group["names"].append(file.name)
    return [groups[key] for key in sorted(groups)]


def _uneven(subject: Path, found: str) -> UnusableError:
    return UnusableError(
        "uneven-slices", subject, found, "Export the whole series again, one acquisition a series"
    )


def _check_positions(subject: Path, positions: np.ndarray, heights: np.ndarray) -> None:
    gaps = np.diff(heights)
    if gaps.min() < 1e-3:
        raise _uneven(subject, f"has several slices at {heights[gaps.argmin()]:g} mm")
    usual = float(np.median(gaps))
    worst = np.abs(gaps - usual).argmax()
    if abs(gaps[worst] - usual) > _GAP_TOLERANCE * usual:
        raise _uneven(
            subject,
            f"has a gap of {gaps[worst]:.3g} mm after the slice at {heights[worst]:g} mm, where "
            f"the usual gap is {usual:.3g} mm",
        )
    drift = np.abs(positions - np.linspace(positions[0], positions[-1], len(positions))).max()
    if drift > usual / 2:
        raise _uneven(subject, f"has slices up to {drift:.3g} mm off an even grid")


def read_series(folder: Path, files: Sequence[Path]) -> Volume:
    subject = folder / f"{files[0].name} (a series of {len(files)})"
    headers = itk.read_headers(subject, files, _CODEC)
    for file, header in zip(files, headers, strict=True):
        itk.check_header(file, header)
    first = headers[0]
    if "LOCALIZER" in first.get("kind", ""):
        raise UnusableError("too-thin", subject, "is a scout image", "Leave it out")
    size, affine = itk.size_and_affine(first)
    if len(files) == 1:  # One multi-frame file, or a single slice.
        return Volume(itk.read_voxels(subject, files, _CODEC, size), affine)
    if size[2] > 1:
        raise UnusableError("not-3d", subject, "has several volumes", "Give each its own folder")

    tags = {"position": 3, "orientation": 6, "pixel_spacing": 2}
    values = [[_numbers(header, *tag) for header in headers] for tag in tags.items()]
    if any(each is None for column in values for each in column):
        raise no_orientation(subject, "a slice lacks its position, orientation or pixel spacing")
    positions, orientations, pixels = map(np.array, values)
    alike = all(np.allclose(each, each[0], atol=1e-3) for each in (orientations, pixels))
    if not alike or any(header["size"] != first["size"] for header in headers):
        raise _uneven(subject, "has slices of different size, spacing or orientation")
    along_row, along_column = orientations[0].reshape(2, 3)
    heights = positions @ np.cross(along_row, along_column)
    order = np.argsort(heights)
    positions = positions[order]
    _check_positions(subject, positions, heights[order])

    # The step between slices is taken as it is, so that a gantry tilt stays in the affine.
    step = (positions[-1] - positions[0]) / (len(files) - 1)
    affine[:3] = np.stack(
        [along_row * pixels[0, 1], along_column * pixels[0, 0], step, positions[0]], 1
    )
    size[2] = len(files)
    check_dimensions(subject, size)
    voxels = itk.read_voxels(subject, [files[index] for index in order], _CODEC, size)
    return Volume(voxels, itk.LPS_TO_RAS @ affine)
