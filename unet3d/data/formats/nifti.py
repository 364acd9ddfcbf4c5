"""Read NIfTI by what a file holds, not by its name, and write it."""

import gzip
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.spatialimages import HeaderDataError

from unet3d.data.findings import (
    DEFLATE_MAX_RATIO,
    EXPORT_AGAIN,
    UNPLACED,
    UnusableError,
    check_dimensions,
    check_holds,
    no_orientation,
    not_scalar,
)
from unet3d.origin import Origin
from unet3d.runtime.atomic import atomic_file
from unet3d.structs import Finding, Volume

_HEADERS = {348: nib.Nifti1Header, 540: nib.Nifti2Header}
_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_CHUNK = 1 << 20
_ROUNDED_QUATERNION = 1e-2
_ALIGNED = 2  # Up to this code, an sform is in a patient's space. Higher ones are templates'.
_SAME_SPACING = 0.02
_LARGEST_EXTENSION = 1 << 22
_UNREADABLE: Any = (OSError, ValueError, EOFError, OverflowError, igzip_lib.IsalError)


@dataclass(frozen=True)
class Scaled(Volume):
    step: float  # Between two values that the file can store.


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    # Decompression is most of a cold start, and ISA-L's is the fastest.
    return cast("IO[bytes]", igzip.open(path, "rb")) if compressed else path.open("rb")


def _read_header(path: Path) -> Any:
    with _open(path) as file:
        start = file.read(max(_HEADERS))
    for size, kind in _HEADERS.items():
        for order, code in (("little", "<"), ("big", ">")):
            if start[:4] == size.to_bytes(4, order) and len(start) >= size:  # type: ignore[arg-type]
                # Unchecked, because nibabel's repairs would turn a zero spacing into 1 mm.
                return kind(start[:size], endianness=code, check=False)
    raise UnusableError("unreadable", path, "has no NIfTI header", EXPORT_AGAIN)


def _header_if_any(path: Path) -> Any:
    """Return None for what is no sound NIfTI file. Reading its voxels then says why."""
    with suppress(*_UNREADABLE):
        return _read_header(path) if path.is_file() else None
    return None


def is_damaged(path: Path) -> bool:
    """Whether a file is named as NIfTI, and not even its header can be read."""
    return path.name.lower().endswith((".nii", ".nii.gz")) and _header_if_any(path) is None


def read_descrip(path: Path) -> str:
    """The header's free text, or nothing if this is no NIfTI file."""
    header = _header_if_any(path)
    return "" if header is None else header["descrip"].item().decode(errors="replace")


def volume_count(path: Path) -> int:
    """Return the length of the fourth axis, or 1 if there is none or the file cannot be read."""
    header = _header_if_any(path)
    return int(header["dim"][4]) if header is not None and header["dim"][0] == 4 else 1


def label_table(path: Path) -> dict[int, str]:
    """Return the names in a header extension, as Caret and TotalSegmentator write them."""
    if (header := _header_if_any(path)) is None:
        return {}
    with suppress(*_UNREADABLE, KeyError, ElementTree.ParseError), _open(path) as file:
        # By its content, since writers do not agree on the extension's code.
        start = file.read(min(abs(int(header["vox_offset"])), _LARGEST_EXTENSION))
        if table := re.search(rb"<LabelTable\b.*?</LabelTable>", start, re.DOTALL):
            labels = ElementTree.fromstring(table[0]).iter("Label")
            names = {int(each.attrib["Key"]): (each.text or "").strip() for each in labels}
            return {value: name for value, name in names.items() if name and 0 < value < 2**16}
    return {}


def voxel_file(path: Path) -> Path:
    """The `.img` beside a `.hdr`; any other file holds its own voxels."""
    name = path.name.lower().removesuffix(".gz")
    if not name.endswith(".hdr"):
        return path
    stem = name.removesuffix(".hdr")
    for sibling in sorted(path.parent.iterdir()):
        if sibling.name.lower() in (f"{stem}.img", f"{stem}.img.gz") and sibling.is_file():
            return sibling
    raise UnusableError("truncated", path, "has no .img file beside it", "Copy the .img file too")


def _forms(header: Any) -> dict[str, np.ndarray]:
    forms = {}
    is_nifti = header["magic"].item()[:2] in (b"n+", b"ni")
    if is_nifti and header["sform_code"] > 0:
        forms["sform"] = header.get_sform()
    if is_nifti and header["qform_code"] > 0:
        pixdim = np.array(header["pixdim"], dtype=float)
        # The standard reads any other qfac as 1, and only the size of a spacing.
        header["pixdim"] = [-1 if pixdim[0] < 0 else 1, *np.abs(pixdim[1:])]
        parts = ("quatern_b", "quatern_c", "quatern_d")
        length = math.hypot(*(float(header[part]) for part in parts))
        for part in parts if 1 < length < 1 + _ROUNDED_QUATERNION else ():
            header[part] = header[part] / length
        forms["qform"] = header.get_qform()
    return forms


def _affine(path: Path, header: Any, trust: str) -> np.ndarray:
    if trust == UNPLACED:
        return np.eye(4)
    if not (forms := _forms(header)):
        if header["magic"].item()[:2] not in (b"n+", b"ni"):
            raise no_orientation(path, "is in the Analyze format, which holds no orientation")
        raise no_orientation(path, "has neither a qform nor an sform")
    sound = [form for form in forms.values() if np.isfinite(form).all() and np.linalg.det(form)]
    if len(sound) == 2 and trust not in forms:
        sform, qform = (form[:3, :3] / np.linalg.norm(form[:3, :3], axis=0) for form in sound)
        # Any gantry tilt, which only an sform can hold, stays under 45 degrees.
        if ((sform * qform).sum(axis=0) < math.sqrt(0.5)).any():
            codes = ["".join(map(str, nib.aff2axcodes(form))) for form in sound]
            raise UnusableError(
                "orientation-conflict",
                path,
                f"the sform says {codes[0]} and the qform says {codes[1]}",
                "Check it in a viewer, then set data.trust=sform or data.trust=qform",
            )
    affine = np.array(forms.get(trust, (sound or list(forms.values()))[0]), dtype=float)
    affine[:3] *= _MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine


def _show(values: np.ndarray, joint: str) -> str:
    return joint.join(f"{each:.4g}" for each in values)


def _contradiction(path: Path, header: Any) -> Finding | None:
    forms = _forms(header)
    if (sform := forms.get("sform")) is None or header["sform_code"] > _ALIGNED:
        return None
    steps, pixdim = sform[:3, :3], np.abs(header["pixdim"][1:4]).astype(float)
    spacing = np.linalg.norm(steps, axis=0)
    # With a gantry tilt, writers give either a slice's step or its distance from the next.
    distances = 1 / np.linalg.norm(np.linalg.inv(steps), axis=1)
    agrees = np.isclose([spacing, distances], pixdim, rtol=_SAME_SPACING).any(axis=0)
    fix = "Mend its header. If its sform is right, set data.trust=sform"
    fix += ", and if its qform is, data.trust=qform" * ("qform" in forms)
    # A writer that fills in the sform alone leaves pixdim at 1.
    is_blank = "qform" not in forms and not any(header[f"qoffset_{axis}"] for axis in "xyz")
    if not (agrees | ~(pixdim > 0) | (is_blank and (pixdim == 1).all())).all():
        found = (
            f"its header contradicts itself: the sform gives voxels of {_show(spacing, ' x ')} mm "
            f"and pixdim {_show(pixdim, ' x ')} mm, as when a resampled scan keeps an old sform"
        )
        return Finding("header-conflict", str(path), found, fix)
    if (qform := forms.get("qform")) is None:
        return None
    is_tilted = not np.allclose(spacing, distances, rtol=1e-4)
    is_turned = not is_tilted and np.abs((steps - qform[:3, :3]) / spacing).max() > 0.03
    is_moved = np.linalg.norm(sform[:3, 3] - qform[:3, 3]) > np.linalg.norm(spacing)
    # Under another code, an sform may rightly hold a registration. That is never a mere shift.
    if header["sform_code"] == header["qform_code"] if is_turned else is_moved:
        found = (
            f"its sform starts at ({_show(sform[:3, 3], ', ')}) and its qform at "
            f"({_show(qform[:3, 3], ', ')}){', turned against it' * bool(is_turned)}. "
            "The sform is used"
        )
        return Finding("header-conflict", str(path), found, fix, fatal=False)
    return None


def contradiction(path: Path, trust: str) -> Finding | None:
    """Compare the places where a header says the same twice, unless the user trusts one."""
    if trust != "auto" or (header := _header_if_any(path)) is None:
        return None
    with suppress(HeaderDataError, ValueError), np.errstate(all="ignore"):
        _affine(path, header, trust)  # A header that cannot be read is refused for that.
        return _contradiction(path, header)
    return None


def _read_bytes(path: Path, offset: int, count: int) -> bytearray:
    """Grow with what the file really holds, so that a lying header allocates nothing."""
    content = bytearray()
    with _open(path) as file:
        ratio = DEFLATE_MAX_RATIO if isinstance(file, gzip.GzipFile) else 1
        check_holds(path, offset + count, path.stat().st_size * ratio)
        file.seek(offset)
        while chunk := file.read(min(_CHUNK, count - len(content))):
            content += chunk
        file.read(1)  # Reaching the end makes gzip verify its checksum.
    check_holds(path, offset + count, offset + len(content))
    return content


def _shape(path: Path, header: Any, is_component: bool) -> list[int]:
    dimensions = [int(size) for size in header["dim"]]
    if not 1 <= dimensions[0] <= 7:
        raise UnusableError("unreadable", path, f"claims {dimensions[0]} axes", EXPORT_AGAIN)
    shape = [*dimensions[1 : dimensions[0] + 1], 1, 1][: max(dimensions[0], 3)]
    check_dimensions(path, shape[:3] if is_component else shape)
    return shape[:3]


def _read(path: Path, trust: str, component: int | None) -> Volume:
    header = _read_header(path)
    shape, dtype = _shape(path, header, component is not None), header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise not_scalar(path, header.get_value_label("datatype"))
    affine = _affine(path, header, trust)
    source = voxel_file(path)
    # Some writers leave the offset at 0 in a single file; the voxels still follow the header.
    offset = max(int(header["vox_offset"]), header.single_vox_offset if source == path else 0)
    length = math.prod(shape) * dtype.itemsize
    content = _read_bytes(source, offset + (component or 0) * length, length)
    voxels = np.frombuffer(content, dtype).reshape(1, *shape[::-1])
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    intercept = intercept if math.isfinite(intercept) else 0.0
    if math.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0):
        scaled = np.empty(voxels.shape, np.float32)
        for index, plane in enumerate(voxels[0]):  # In doubles, without a double-sized copy.
            scaled[0, index] = plane.astype(np.float64) * slope + intercept
        return Scaled(scaled, affine, 0 if dtype.kind == "f" else abs(slope))
    return Volume(voxels, affine)


def read_nifti(path: Path, trust: str = "auto", component: int | None = None) -> Volume:
    """Return the stored values, scaled, on the file's own axes.

    `trust` picks qform or sform, and `component` one volume along a fourth axis.
    """
    try:
        with np.errstate(all="ignore"):
            return _read(path, trust, component)
    except UnusableError:
        raise
    except (EOFError, igzip_lib.IsalError, gzip.BadGzipFile) as error:  # type: ignore[misc]
        found = f"its compressed data is cut short or damaged ({error})"
        raise UnusableError("truncated", path, found, EXPORT_AGAIN) from None
    except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
        found = f"its header is damaged ({error!r})"
        raise UnusableError("unreadable", path, found, EXPORT_AGAIN) from None


def from_nibabel(subject: Any, image: Any, trust: str) -> Volume:
    """An image in memory, read as its file would be."""
    image = nib.squeeze_image(nib.Nifti1Image.from_image(image))
    if image.ndim != 3:
        raise UnusableError(
            "unreadable", subject, f"has the shape {image.shape}", "Give one volume"
        )
    origin = Origin.from_mark(image.header["descrip"].item().decode(errors="replace"))
    affine = _affine(subject, image.header, trust)
    return Volume(np.asarray(image.dataobj).T[None], affine, origin=origin)


def write_nifti(path: Path, volume: Volume, description: str | None = None) -> None:
    """The header's free text is `description`, or by default the mark of the volume's origin."""
    description = volume.origin.mark if description is None else description
    image = nib.Nifti1Image(volume.voxels[0].T, volume.affine, dtype=volume.voxels.dtype)
    image.set_qform(volume.affine, code="scanner")
    image.set_sform(volume.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description.encode()[:79]
    with atomic_file(path) as partial:
        nib.save(image, partial)
