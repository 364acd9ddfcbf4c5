"""Read the slices of one series as a volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from scipy import ndimage

from unet3d.data.findings import EXPORT_AGAIN, UnusableError, check_dimensions, no_orientation
from unet3d.data.formats.dicom.files import open_dataset, parsing, stored_frames
from unet3d.data.formats.dicom.headers import Content, Frame, Header, header_of
from unet3d.data.formats.dicom.stack import stack_of, uneven
from unet3d.data.formats.itk import LPS_TO_RAS
from unet3d.data.intensity import AIR_HU
from unet3d.structs import Volume


@dataclass(frozen=True)
class Series(Volume):
    modality: str
    is_rescaled: bool  # The header says how stored values become the modality's unit.
    places: np.ndarray  # The depth index of each acquired slice. Uneven ones fall between.
    uids: frozenset[str]  # Of the series and its images.
    frame_of_reference: str


def _padding(data: Dataset, stored: np.ndarray) -> np.ndarray | None:
    ends = [data.get(tag) for tag in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    # Writers disagree on whether the tag is signed, so take its 16 bits as the pixels are.
    bits = (int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in ends)
    kind = np.int16 if data.get("PixelRepresentation") else np.uint16
    typed = np.array([each for each in bits if each is not None]).astype(kind)
    return (typed.min() <= stored) & (stored <= typed.max())


def _rescaled(data: Dataset, frame: Frame, stored: np.ndarray, is_ct: bool) -> np.ndarray:
    slope, intercept = frame.rescale or (1, 0)
    values = stored * float(slope) + intercept
    if is_ct and (padding := _padding(data, stored)) is not None:
        if (np.abs(values[padding]) < -AIR_HU).any():  # Tissue may have this value too.
            rim = np.pad(np.zeros(np.subtract(padding.shape, 2), bool), 1, constant_values=True)
            padding = ndimage.binary_propagation(rim & padding, mask=padding)
        values[padding] = AIR_HU
    with np.errstate(all="ignore"):
        whole = values.astype(np.int16)
        return whole if np.array_equal(whole, values) else values.astype(np.float32)


def _require_alike(subject: Path, slices: Sequence[tuple[Header, Frame]]) -> None:
    if not slices or any(header.content != Content.SLICES for header, _ in slices):
        raise UnusableError("unreadable", subject, "holds a file that is no slice", EXPORT_AGAIN)
    if not all(frame.is_placed for _, frame in slices):
        raise no_orientation(subject, "a slice lacks its position, orientation or pixel spacing")
    layouts = [[*h.size, *(f.orientation or ()), *(f.pixel_spacing or ())] for h, f in slices]
    if not np.allclose(layouts, layouts[0], rtol=0, atol=1e-3):
        raise uneven(subject, "has slices of different size, spacing or orientation")
    if len(slices) < 2:
        raise UnusableError("too-thin", subject, "is a single slice", "Leave it out")
    check_dimensions(subject, [*slices[0][0].size, len(slices)])


def read_series(files: Sequence[Path], frames: Sequence[tuple[int, int]] = ()) -> Series:
    """Read slices as a volume. `frames` selects (file, frame) indices, and by default all."""
    subject, datasets, headers = files[0].with_name(f"{files[0].name} (and its series)"), {}, []
    for file in files:
        with parsing(file):
            datasets[file] = open_dataset(file)
            headers.append(header_of(datasets[file]))
    frames = frames or [(at, n) for at, each in enumerate(headers) for n in range(len(each.frames))]
    slices = [(headers[at], headers[at].frames[index]) for at, index in frames]
    _require_alike(subject, slices)

    header, first = slices[0]
    along_row, along_column = np.reshape(first.orientation or (), (2, 3))
    positions = np.array([frame.position for _, frame in slices])
    heights = positions @ np.cross(along_row, along_column)
    order = np.argsort(heights)
    numbers = [slices[at][0].number for at in order]
    stack = stack_of(subject, positions[order], heights[order], numbers)

    stored = stored_frames(subject, datasets)
    for file, each, values in zip(files, headers, stored, strict=True):
        if len(values) != len(each.frames):
            raise UnusableError("unreadable", file, "does not match its own header", EXPORT_AGAIN)
    planes = []
    for at, index in (frames[place] for place in order):
        with parsing(files[at]):
            frame, is_ct = headers[at].frames[index], header.modality == "CT"
            planes.append(_rescaled(datasets[files[at]], frame, stored[at][index], is_ct))
    between_rows, between_columns = np.array(first.pixel_spacing)
    axes = [along_row * between_columns, along_column * between_rows, stack.step]
    affine = np.eye(4)
    affine[:3] = np.stack([*axes, positions[order[0]]], 1)
    is_rescaled = all(frame.rescale for _, frame in slices)
    voxels = stack.resampled(np.stack(planes))[None]
    uids = frozenset(uid for each in headers for uid in (each.series, each.instance))
    stated = (header.modality, is_rescaled, stack.places, uids, header.frame_of_reference)
    return Series(voxels, LPS_TO_RAS @ affine, *stated)
