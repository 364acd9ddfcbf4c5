"""What a DICOM header says, as plain values that can be cached.

A classic file is one frame and an enhanced file many, so every later check serves both.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from unet3d.data.formats.dicom.attributes import OTHER_UNITS, FrameAttributes, Quantity, within

_INTERPOLATED = "INTERPOLATED_PLANAR"  # Not in the standard, but planning systems write it.
_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_ROIS, _COLOURS = "StructureSetROISequence", "PhotometricInterpretation"
_DATED = ("StructureSet", "Content")
_PROJECTIONS = re.compile(r"\b(MIP|MINIP|MIN IP|PROJECTION IMAGE)\b")


class Content(StrEnum):
    SLICES = "slices"
    SCOUT = "scouts"
    PICTURE = "pictures"
    DERIVED = "projections and maps"
    STRUCTURE_SET = "structure sets"
    SEGMENTATION = "segmentations"
    OTHER = "other objects"


@dataclass(frozen=True)
class Frame:
    """Lengths are in mm and LPS. A value that the header lacks is None."""

    position: list[float] | None
    orientation: list[float] | None  # The directions of a row and of a column.
    pixel_spacing: list[float] | None  # Between rows, and between columns.
    rescale: list[float] | None  # Slope and intercept.
    dimensions: dict[str, str] = field(default_factory=dict)  # What may tell volumes apart.
    quantity: str = Quantity.SCAN.value
    stands_for_many: bool = False  # Its file has several frames, and places none.

    @property
    def is_placed(self) -> bool:
        return None not in (self.position, self.orientation, self.pixel_spacing)


@dataclass(frozen=True)
class Header:
    content: str
    modality: str
    patient: str
    study: str
    series: str
    series_number: str
    instance: str
    number: int | None  # The instance's, in its series.
    frame_of_reference: str
    size: list[int] = field(default_factory=list)  # Rows and columns.
    frames: list[Frame] = field(default_factory=list)
    structures: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Contours that enclose nothing, in words.
    made: str = ""  # When the structures were drawn, in a form that sorts.
    references: list[str] = field(default_factory=list)  # The series and images drawn on.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Header":
        return replace(cls(**values), frames=[Frame(**frame) for frame in values["frames"]])


def _text(data: Dataset, tag: str) -> str:
    value = data.get(tag)
    return "" if value is None else str(value).strip(" \0")


def _numbers(value: Any, count: int) -> list[float] | None:
    try:
        values = [float(each) for each in (value if isinstance(value, MultiValue) else [value])]
    except (TypeError, ValueError):
        return None
    return values if len(values) == count and all(map(math.isfinite, values)) else None


def _frame(data: Dataset, groups: list[Dataset]) -> Frame:
    attributes = FrameAttributes(data, groups)

    def numbers(sequence: str, tag: str, count: int) -> list[float] | None:
        try:
            return _numbers(attributes.value(tag, sequence), count)
        except ValueError:  # Text where a number belongs.
            return None

    slope, intercept = (
        _numbers(attributes.value(tag, "PixelValueTransformationSequence"), 1)
        for tag in ("RescaleSlope", "RescaleIntercept")
    )
    return Frame(
        numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        numbers("PixelMeasuresSequence", "PixelSpacing", 2),
        [(slope or [1])[0] or 1, (intercept or [0])[0]] if slope or intercept else None,
        attributes.dimensions(),
        attributes.quantity().value,
    )


def frames_of(data: Dataset) -> list[Frame]:
    shared = list(data.get("SharedFunctionalGroupsSequence") or ())
    if own := data.get("PerFrameFunctionalGroupsSequence"):
        return [_frame(data, [group, *shared]) for group in own]
    if int(data.get("NumberOfFrames") or 1) > 1:
        return [Frame(None, None, None, None, stands_for_many=True)]
    return [_frame(data, shared)]


def structure_names(data: Dataset) -> dict[int, str]:
    """Return the names in a structure set or a segmentation, by their numbers in the file."""
    rois = ((each.ROINumber, each.get("ROIName")) for each in within(data, _ROIS))
    segments = within(data, "SegmentSequence")
    named = [*rois, *((n, s.get("SegmentLabel")) for s in segments if (n := s.SegmentNumber))]
    return {int(number): str(name or "").strip() or f"structure_{number}" for number, name in named}


def _contours(data: Dataset) -> Iterator[tuple[int, str, Dataset]]:
    for roi in within(data, "ROIContourSequence"):
        for contour in within(roi, "ContourSequence"):
            kind = _text(contour, "ContourGeometricType").upper()
            yield int(roi.ReferencedROINumber), kind, contour


def _is_closed(kind: str) -> bool:
    return kind.startswith("CLOSED") or kind == _INTERPOLATED


def closed_contours(data: Dataset) -> list[tuple[int, str, Dataset]]:
    """Return each with its structure's number and its type. Points and open lines are not."""
    return [(number, kind, each) for number, kind, each in _contours(data) if _is_closed(kind)]


def _skipped(data: Dataset, names: dict[int, str]) -> list[str]:
    kinds = Counter((number, kind) for number, kind, _ in _contours(data))
    found = [
        f"{names.get(number, number)} ({count} {kind or 'of no type'})"
        for (number, kind), count in kinds.items()
        if not (_is_closed(kind) and number in names)
    ]
    drawn = {number for number, _ in kinds}
    return found + [f"{name} (no contour)" for n, name in names.items() if n not in drawn]


def _drawn(data: Dataset, content: Content) -> dict[str, Any]:
    names, frame = structure_names(data), _text(data, "FrameOfReferenceUID")
    skipped = []
    if content == Content.STRUCTURE_SET:
        path = ("RTReferencedStudySequence", "RTReferencedSeriesSequence")
        series = list(within(data, "ReferencedFrameOfReferenceSequence", *path))
        contours, skipped = closed_contours(data), _skipped(data, names)
        images = [image for *_, each in contours for image in within(each, "ContourImageSequence")]
        names = {number: names[number] for number, *_ in contours if number in names}
        frames = (_text(each, "ReferencedFrameOfReferenceUID") for each in within(data, _ROIS))
        frame = next(filter(None, frames), frame)
    else:
        if data.get("SegmentationType") == "LABELMAP":  # Its background may have any number.
            names.pop(data.get("PixelPaddingValue"), None)
        series = list(within(data, "ReferencedSeriesSequence"))
        images = list(within(data, "ReferencedSeriesSequence", "ReferencedInstanceSequence"))
    references = {_text(each, "SeriesInstanceUID") for each in series}
    references |= {_text(each, "ReferencedSOPInstanceUID") for each in images}
    return {
        "structures": list(dict.fromkeys(names.values())),
        "skipped": skipped,
        "references": sorted(references - {""}),
        "frame_of_reference": frame,
        "made": max(_text(data, f"{kind}Date") + _text(data, f"{kind}Time") for kind in _DATED),
    }


def _content(data: Dataset, storage: uid.UID, frames: list[Frame]) -> Content:
    if storage == uid.RTStructureSetStorage or _ROIS in data:
        return Content.STRUCTURE_SET
    if "SegmentSequence" in data and "Rows" in data:
        return Content.SEGMENTATION
    if storage.name.startswith("RT "):  # A dose has pixels and a position too.
        return Content.OTHER
    if not frames:
        is_named = "SOPInstanceUID" in data or storage == uid.MediaStorageDirectoryStorage
        if not is_named or "Image Storage" in storage.name:
            raise ValueError("its header ends early")
        return Content.OTHER
    if "LOCALIZER" in _text(data, "ImageType").upper():
        return Content.SCOUT
    if _PROJECTIONS.search(_text(data, "ImageType")) or _text(data, "RescaleType") in OTHER_UNITS:
        return Content.DERIVED
    is_grey = data.get("SamplesPerPixel", 1) == 1 and "PALETTE" not in _text(data, _COLOURS)
    # A CT slice without its position is an error to report, and no screenshot.
    must_be_placed = storage in _CT_CLASSES and "SECONDARY" not in _text(data, "ImageType")
    is_placed = all(frame.is_placed for frame in frames)
    return Content.SLICES if is_grey and (is_placed or must_be_placed) else Content.PICTURE


def header_of(data: Dataset) -> Header:
    stated = _text(data, "SOPClassUID") or _text(data.file_meta, "MediaStorageSOPClassUID")
    storage, has_pixels = uid.UID(stated), "Rows" in data and "BitsAllocated" in data
    frames = frames_of(data) if has_pixels and "SegmentSequence" not in data else []
    content, number = _content(data, storage, frames), _text(data, "InstanceNumber")
    values: dict[str, Any] = {
        "modality": _text(data, "Modality").upper() or ("CT" if storage in _CT_CLASSES else "OT"),
        "patient": _text(data, "PatientID"),
        "study": _text(data, "StudyInstanceUID"),
        "series": _text(data, "SeriesInstanceUID"),
        "series_number": _text(data, "SeriesNumber"),
        "instance": _text(data, "SOPInstanceUID"),
        "number": int(number) if number.isdecimal() else None,
        "frame_of_reference": _text(data, "FrameOfReferenceUID"),
    }
    if content in (Content.STRUCTURE_SET, Content.SEGMENTATION):
        values |= _drawn(data, content)
    elif content == Content.SLICES:
        values |= {"size": [int(data.Rows), int(data.Columns)], "frames": frames}
    return Header(content.value, **values)
