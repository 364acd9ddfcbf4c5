"""A sample's labels as an RT structure set, for planning systems that cannot read segmentations."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from contourpy import contour_generator
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

_FROM_THE_SERIES = (
    *("SpecificCharacterSet", "PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "StudyDescription"),
    *("ReferringPhysicianName", "AccessionNumber", "SeriesDescription", "Manufacturer"),
    *("SoftwareVersions", "FrameOfReferenceUID", "PositionReferenceIndicator", "SyntheticData"),
    "ImageComments",  # The mark of its origin.
)
_COLOURS = ((230, 25, 75), (60, 180, 75), (255, 225, 25), (0, 130, 200), (245, 130, 48))
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def _item(**values: Any) -> Dataset:
    data = Dataset()
    for keyword, value in values.items():
        setattr(data, keyword, value)
    return data


def _reference(image: Dataset) -> Dataset:
    return _item(
        ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID
    )


def _with_keyholes(outline: np.ndarray, holes: Sequence[np.ndarray]) -> np.ndarray:
    """Join each hole to its outline by a channel of no width, as DICOM's PS3.3 C.8.8.6.3 has it.

    A channel runs left along a row, inside the structure, to the first edge that it meets. That is
    the outline's or an earlier hole's, since the holes are taken from left to right.
    """
    for hole in sorted(holes, key=lambda points: points[:, 0].min()):
        hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
        gaps = hole[0] - outline
        at = np.where((np.abs(gaps[:, 1]) < 0.25) & (gaps[:, 0] > 0), gaps[:, 0], np.inf).argmin()
        outline = np.concatenate([outline[: at + 1], hole, hole[:1], outline[at:]])
    return outline


def _outlines(inside: np.ndarray) -> Iterator[np.ndarray]:
    """Outlines run halfway between voxels' centres, so no reader can doubt which are inside."""
    parts: Any = contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset").filled(0.5, 2)
    for points, starts in zip(*parts, strict=True):
        # A ring's last point repeats its first.
        outline, *holes = (ring[:-1] - 1 for ring in np.split(points, starts[1:-1]))
        yield _with_keyholes(outline, holes)


def _contours(image: Dataset, inside: np.ndarray) -> Iterator[Dataset]:
    steps = np.reshape(image.ImageOrientationPatient, (2, 3)).astype(float)
    steps *= np.array(image.PixelSpacing, float)[::-1, None]
    for corners in _outlines(inside):
        points = np.array(image.ImagePositionPatient, float) + corners @ steps
        yield _item(
            ContourImageSequence=[_reference(image)],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(points),
            ContourData=[f"{value:.4f}" for value in points.ravel()],
        )


def structure_set(
    slices: Sequence[Dataset], labels: np.ndarray, structures: Mapping[int, str]
) -> Dataset:
    """Trace a label map as an RT structure set. `labels` has a plane for each of `slices`."""
    first, frame = slices[0], slices[0].FrameOfReferenceUID
    series = _item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=[_reference(image) for image in slices],
    )
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    data = _item(
        **{keyword: copy.copy(first.get(keyword)) for keyword in _FROM_THE_SERIES},
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        Modality="RTSTRUCT",
        SeriesNumber=101,
        InstanceNumber=1,
        OperatorsName=None,
        StructureSetLabel=first.PatientName.family_name,
        StructureSetDate=first.ContentDate,
        StructureSetTime=first.ContentTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    for number, (value, name) in enumerate(structures.items(), 1):
        data.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ROIName=name,
                ReferencedFrameOfReferenceUID=frame,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        colour = list(_COLOURS[(number - 1) % len(_COLOURS)])
        drawn = _item(ReferencedROINumber=number, ROIDisplayColor=colour)
        planes = zip(slices, labels == value, strict=True)
        if contours := [c for image, own in planes if own.any() for c in _contours(image, own)]:
            drawn.ContourSequence = contours
        data.ROIContourSequence.append(drawn)
        data.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=None,
                ROIInterpreter=None,
            )
        )
    data.file_meta = FileMetaDataset()
    # With explicit VR, a contour could hold only 64 kB.
    data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return data
