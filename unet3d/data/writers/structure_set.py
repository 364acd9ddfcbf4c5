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
    *("SoftwareVersions", "FrameOfReferenceUID", "PositionReferenceIndicator"),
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


def _contours(image: Dataset, inside: np.ndarray) -> Iterator[Dataset]:
    """Outlines run halfway between voxels' centres, so no reader can doubt which are inside."""
    steps = np.reshape(image.ImageOrientationPatient, (2, 3)).astype(float)
    steps *= np.array(image.PixelSpacing, float)[::-1, None]
    for line in contour_generator(z=np.pad(inside, 1).astype(float)).lines(0.5):
        corners = np.asarray(line)[:-1] - 1  # Its last point repeats the first.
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
