"""A series for each channel of a sample, with its labels as a segmentation and a structure set.

Every tag is made here, so none can be a patient's.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.valuerep import format_number_as_ds

from unet3d.data.formats.itk import LPS_TO_RAS
from unet3d.data.formats.records import LABELS, STRUCTURE_SET
from unet3d.data.geometry.grid import to_ras
from unet3d.data.sample import Sample
from unet3d.data.writers.base import Writer
from unet3d.data.writers.nifti import plain_paths
from unet3d.data.writers.structure_set import structure_set
from unet3d.runtime.errors import InputError
from unet3d.structs import Modality, Volume

_MAKER = "unet3d"
_FEWEST_LEVELS = 250
_SLICE_NAME = "slice_{:04d}.dcm"
_KNOWN_TO_BE_UNKNOWN = (
    *("PatientBirthDate", "PatientSex", "ReferringPhysicianName", "AccessionNumber"),
    *("PositionReferenceIndicator", "AcquisitionNumber", "Laterality"),
)
# What each kind of image must state. None is a tag that is required and unknown.
_TAGS: dict[Modality, dict[str, object]] = {
    Modality.CT: {
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "PatientPosition": "HFS",  # Planning systems ask for one. The geometry does not rest on it.
        "KVP": None,
        "RescaleType": "HU",
        "WindowCenter": 40,
        "WindowWidth": 400,
    },
    Modality.MR: {
        "SOPClassUID": uid.MRImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
        "PatientPosition": "HFS",
        "ScanningSequence": "RM",  # Research mode.
        "SequenceVariant": "NONE",
        **dict.fromkeys(("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime")),
        "EchoTrainLength": None,
    },
    Modality.PET: {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "ImageType": ["DERIVED", "PRIMARY"],
        "SeriesType": ["STATIC", "IMAGE"],
        "Units": "NONE",
        "CountsSource": "EMISSION",
        "DecayCorrection": "NONE",
        "FrameReferenceTime": 0,
        **dict.fromkeys(("CorrectedImage", "CollimatorType", "ActualFrameDuration")),
        **dict.fromkeys(("AcquisitionDate", "AcquisitionTime")),
        "RadiopharmaceuticalInformationSequence": [],
        "PatientOrientationCodeSequence": [],
        "PatientGantryRelationshipCodeSequence": [],
    },
}


def _new_uid() -> uid.UID:
    return uid.generate_uid(prefix=None)  # From a random UUID, so it needs no registered root.


def _decimals(values: ArrayLike) -> list[str]:
    return [format_number_as_ds(round(float(each), 8) + 0.0) for each in np.ravel(values)]


def _as_a_scanner_would(volume: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Slices from the feet up, rows from the front, and their affine in LPS."""
    upright = to_ras(volume)
    flips = np.array([[0, -1], [1, -1], [2, 1]])
    affine = upright.affine @ nib.orientations.inv_ornt_aff(flips, upright.shape[::-1])
    return upright.voxels[0, :, ::-1, ::-1], LPS_TO_RAS @ affine


def _shared_tags(sample: Sample) -> dict[str, object]:
    """A viewer shows the patient's name and the descriptions over every slice."""
    study, now = _new_uid(), datetime.now()
    is_derived = sample.origin.voxels == "derived"
    mark = "PATIENT-DERIVED" if is_derived else "SYNTHETIC"
    warning = "generated from a patient's scan" if is_derived else "not a patient"
    return {
        "SpecificCharacterSet": "ISO_IR 192",
        "SyntheticData": "YES",
        "PatientName": f"{mark}^{_MAKER}",
        "PatientID": f"{mark}-{study[-12:]}",
        **dict.fromkeys(("StudyDescription", "SeriesDescription"), f"{mark}: {warning}"),
        **dict.fromkeys(("ImageComments", "DerivationDescription"), sample.description),
        **dict.fromkeys(("StudyDate", "SeriesDate", "ContentDate"), f"{now:%Y%m%d}"),
        **dict.fromkeys(("StudyTime", "SeriesTime", "ContentTime"), f"{now:%H%M%S}"),
        **dict.fromkeys(_KNOWN_TO_BE_UNKNOWN),
        "StudyInstanceUID": study,
        "FrameOfReferenceUID": _new_uid(),
        "StudyID": "1",
        "Manufacturer": _MAKER,
        "SoftwareVersions": version(_MAKER),
    }


def _rescaled(voxels: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
    """Return the values to store, and the tags that turn them back."""
    is_whole = np.array_equal(voxels, voxels.clip(-(2**15), 2**15 - 1).round())
    (slope,) = _decimals(1 if is_whole else max(np.abs(voxels).max() / 32_000, 1e-7))
    tags = {"RescaleSlope": slope, "RescaleIntercept": 0}
    return np.rint(voxels / float(slope)).astype("<i2"), tags


def _rounded(voxels: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
    """Like `_rescaled`, for MR, which has no slope in the standard. Viewers show what is stored.

    Its unit is arbitrary, so values that whole numbers cannot hold are scaled by a power of ten.
    """
    kind = np.dtype("<u2" if voxels.min() >= 0 else "<i2")
    peak, factor = float(np.abs(voxels).max()), 1.0
    if peak > np.iinfo(kind).max or (peak < _FEWEST_LEVELS and (voxels % 1).any()):
        factor = 10.0 ** np.floor(np.log10(np.iinfo(kind).max / peak))
    note = {} if factor == 1 else {"DerivationDescription": f"Multiplied by {factor:g}"}
    return np.rint(voxels.astype(float) * factor).astype(kind), {**note}


def _slices(volume: Volume, modality: Modality, shared: dict[str, object]) -> list[Dataset]:
    voxels, affine = _as_a_scanner_would(volume)
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    along_row, along_column = (affine[:3, :2] / spacing).T
    if abs(along_row @ along_column) > 1e-3:
        raise InputError("DICOM cannot hold slices that are sheared in plane. Use --format plain.")
    stored, scaling = _rounded(voxels) if modality is Modality.MR else _rescaled(voxels)
    tags = {
        **shared,
        **_TAGS[modality],
        "Modality": modality.dicom,
        "SeriesInstanceUID": _new_uid(),
        "ImageOrientationPatient": _decimals([along_row, along_column]),
        "PixelSpacing": _decimals(spacing[::-1]),
        "SliceThickness": _decimals(abs(affine[:3, 2] @ np.cross(along_row, along_column)))[0],
        **scaling,
    }
    slices = []
    for index, plane in enumerate(stored):
        data = Dataset()
        data.file_meta = FileMetaDataset()
        for keyword, value in tags.items():
            setattr(data, keyword, value)
        data.set_pixel_data(plane, "MONOCHROME2", 16)
        data.SOPInstanceUID, data.InstanceNumber = _new_uid(), index + 1
        data.ImagePositionPatient = _decimals((affine @ [0, 0, index, 1])[:3])
        if modality is Modality.PET:
            data.ImageIndex, data.NumberOfSlices = index + 1, len(voxels)
        slices.append(data)
    return slices


def _segmentation(slices: list[Dataset], labels: np.ndarray, names: Mapping[str, int]) -> Dataset:
    import highdicom  # Slow to import.
    from pydicom.sr.codedict import codes

    release, structures = version(_MAKER), {n: value for n, value in names.items() if value}
    maker = highdicom.AlgorithmIdentificationSequence(
        _MAKER, codes.DCM.ArtificialIntelligence, release
    )
    tissue, indices = codes.SCT.Tissue, np.zeros(2**16, np.uint8)
    indices[list(structures.values())] = range(1, len(structures) + 1)
    segments = [
        highdicom.seg.SegmentDescription(number, _label(name), tissue, tissue, "AUTOMATIC", maker)
        for number, name in enumerate(structures, 1)
    ]
    segmentation = highdicom.seg.Segmentation(
        slices,
        indices[labels],
        "BINARY",
        segments,
        series_instance_uid=_new_uid(),
        series_number=100,
        sop_instance_uid=_new_uid(),
        instance_number=1,
        manufacturer=_MAKER,
        manufacturer_model_name=_MAKER,
        software_versions=release,
        device_serial_number="none",
        series_description=slices[0].SeriesDescription,
    )
    segmentation.ContentDate = slices[0].ContentDate
    segmentation.ContentTime = slices[0].ContentTime
    segmentation.SpecificCharacterSet = slices[0].SpecificCharacterSet
    segmentation.SyntheticData = slices[0].SyntheticData
    segmentation.ImageComments = slices[0].ImageComments  # The mark of its origin.
    return segmentation


def _label(name: str) -> str:
    """DICOM allows 64 bytes, with no backslash or control character."""
    return re.sub(r"[\\\x00-\x1f]", " ", name).encode()[:64].decode(errors="ignore")


class DicomWriter(Writer):
    def paths(self, name: str, suffix: str) -> dict[str, Path]:
        return plain_paths(self, name) | {
            "labels": self.folder / LABELS / f"{name}.dcm",
            "structure set": self.folder / LABELS / f"{name}{STRUCTURE_SET}",
        }

    def write(self, paths: Mapping[str, Path], sample: Sample) -> None:
        study, series = _shared_tags(sample), []
        channels = zip(self.channel_roles(), self.channels.values(), sample.voxels, strict=True)
        for number, (role, modality, voxels) in enumerate(channels, 1):
            volume = Volume(voxels[None], sample.affine)
            series.append(_slices(volume, modality, study | {"SeriesNumber": number}))
            paths[role].mkdir()
            for data in series[-1]:
                file = paths[role] / _SLICE_NAME.format(data.InstanceNumber)
                pydicom.dcmwrite(file, data, enforce_file_format=True)
        if sample.labels is not None:
            labels = _as_a_scanner_would(Volume(sample.labels, sample.affine))[0]
            segmentation = _segmentation(series[0], labels, self.vocabulary.labels)
            pydicom.dcmwrite(paths["labels"], segmentation, enforce_file_format=True)
            names = {value: _label(name) for name, value in self.vocabulary.labels.items() if value}
            contours = structure_set(series[0], labels, names)
            pydicom.dcmwrite(paths["structure set"], contours, enforce_file_format=True)
