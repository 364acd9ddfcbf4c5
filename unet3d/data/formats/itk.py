"""NRRD, MetaImage and compressed DICOM pixels, through SimpleITK."""

import json
import math
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.data.findings import (
    DEFLATE_MAX_RATIO,
    EXPORT_AGAIN,
    UnusableError,
    check_dimensions,
    check_holds,
    no_orientation,
    not_scalar,
)
from unet3d.runtime.processes import module_command
from unet3d.structs import Volume

SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
DICOM_CODEC = "GDCMImageIO"
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MILLIMETRES_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SLOWEST_BYTES_PER_SECOND = 1e6


def _ask(subject: Path, paths: Sequence[Path], codec: str, voxels: bool) -> bytes:
    request = {"paths": [str(path.absolute()) for path in paths], "codec": codec, "voxels": voxels}
    size = sum(voxel_file(path).stat().st_size for path in paths)
    try:
        done = subprocess.run(
            module_command("unet3d.data.formats.itk_child"),
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=30 + size / _SLOWEST_BYTES_PER_SECOND,
        )
    except subprocess.TimeoutExpired:
        raise UnusableError("unreadable", subject, "makes its reader hang", EXPORT_AGAIN) from None
    complaints = done.stderr.decode(errors="replace").strip()
    # MetaIO reports a broken compressed stream, and then returns the buffer as if it were whole.
    if done.returncode or (voxels and "Uncompress failed" in complaints):
        reason = complaints.splitlines()[-1][:200] if complaints else "its reader crashed"
        raise UnusableError("unreadable", subject, f"is damaged ({reason})", EXPORT_AGAIN)
    return done.stdout


def read_voxels(
    subject: Path, paths: Sequence[Path], codec: str, size: Sequence[int]
) -> np.ndarray:
    """Join the files' voxels, in order, as (1, depth, height, width). `size` is width first."""
    content, parts, at = _ask(subject, paths, codec, voxels=True), [], 0
    for _ in paths:
        line_end = content.index(b"\n", at) + 1
        dtype, count = json.loads(content[at:line_end])
        parts.append(np.frombuffer(content, dtype, count, line_end))
        at = line_end + parts[-1].nbytes
    voxels = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if voxels.size != math.prod(size):
        raise UnusableError("unreadable", subject, "does not match its own header", EXPORT_AGAIN)
    return voxels.reshape(1, *size[::-1])


def _check_header(subject: Path, header: dict[str, Any], layered: bool) -> None:
    if "error" in header:
        found = f"its header is damaged ({header['error'][:200]})"
        raise UnusableError("unreadable", subject, found, EXPORT_AGAIN)
    if header["components"] > 1 and not layered and subject.name.lower().endswith(".seg.nrrd"):
        found = f"is a segmentation with {header['components']} layers"
        fix = "Keep it beside its scan, as Slicer saved it with its segments' names"
        raise UnusableError("bad-mask", subject, found, f"{fix}, or export one label map")
    if header["complex"] or (header["components"] > 1 and not layered):
        raise not_scalar(subject, "vector, colour or complex")
    check_dimensions(subject, header["size"])


def _size_and_affine(header: dict[str, Any]) -> tuple[list[int], np.ndarray]:
    axes = len(header["size"])
    used = min(axes, 3)
    steps = np.reshape(header["direction"], (axes, axes)) * header["spacing"]
    affine = np.eye(4)
    affine[:used, :used], affine[:used, 3] = steps[:used, :used], header["origin"][:used]
    return [*header["size"], 1, 1][:3], LPS_TO_RAS @ affine


def header_text(path: Path) -> str:
    """The text that both formats begin with, and maybe some voxels."""
    with path.open("rb") as file:
        return file.read(1 << 18).decode(errors="surrogateescape")


def _field(path: Path, names: str) -> str | None:
    text = header_text(path)
    found = re.search(rf"^(?:{names}) *[:=] *(.*?)\s*$", text, re.MULTILINE | re.IGNORECASE)
    return found[1] if found else None


def voxel_file(path: Path) -> Path:
    if path.suffix.lower() not in SUFFIXES:
        return path
    name = _field(path, "ElementDataFile|data ?file")
    if not name or name.upper() == "LOCAL":
        return path
    if name.upper().startswith("LIST") or "%" in name or "\0" in name:
        found = "spreads its voxels over a list of files"
        raise UnusableError("unreadable", path, found, "Save it as one file")
    return path.parent / name


def read_file(path: Path, layered: bool = False, is_placed: bool = True) -> Volume:
    """If it may be `layered`, each layer becomes a channel."""
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    codec = "NrrdImageIO" if is_nrrd else "MetaImageIO"
    (header,) = json.loads(_ask(path, [path], codec, voxels=False))
    _check_header(path, header, layered)
    # ITK would assume LPS.
    if is_placed and not _field(
        path, "space" if is_nrrd else "TransformMatrix|Orientation|Rotation"
    ):
        raise no_orientation(path, "its header gives no orientation")
    size, affine = _size_and_affine(header)
    unit = re.match(r'"(\w+)"', _field(path, "space units") or "")
    affine[:3] *= _MILLIMETRES_PER_UNIT.get(unit[1] if unit else "", 1.0)

    held, encoding = voxel_file(path).stat().st_size, _field(path, "encoding|CompressedData")
    plain = (encoding or "raw").lower() in ("raw", "false")
    claimed = math.prod(size) * header["voxel_bytes"] * header["components"]
    check_holds(path, claimed, held if plain else held * DEFLATE_MAX_RATIO)
    if (compressed := _field(path, "CompressedDataSize") or "").isdecimal():
        check_holds(path, int(compressed), held)
    voxels = read_voxels(path, [path], codec, [header["components"], *size])
    return Volume(np.moveaxis(voxels[0], -1, 0), affine)
