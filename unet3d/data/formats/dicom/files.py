"""Open a DICOM file, and take its stored pixel values out."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset

from unet3d.data.findings import EXPORT_AGAIN, UnusableError
from unet3d.data.formats import itk

_SUFFIXES = (".dcm", ".dicom", ".ima")
_UNSTATED_LENGTH = 0xFFFFFFFF
_PIXEL_TAGS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PixelRepresentation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelData"),
)

# Real exports break the standard's rules for names and UIDs in ways that do no harm here.
warnings.filterwarnings("ignore", module="pydicom|highdicom")


def is_dicom(path: Path) -> bool:
    """Exports often have no extension, so look inside."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """pydicom decodes a value when it is first used, and raises many kinds of error then."""
    try:
        yield
    except UnusableError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        found = f"is damaged ({type(error).__name__}: {str(error)[:200]})"
        raise UnusableError("unreadable", path, found, EXPORT_AGAIN) from None


def open_dataset(path: Path, pixels: bool = True) -> Dataset:
    data = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    last = data.get_item(max(data.keys()), keep_deferred=True) if len(data) else None
    if isinstance(last, RawDataElement) and len(last.value or b"") < last.length < _UNSTATED_LENGTH:
        raise UnusableError("unreadable", path, "is cut short, or is not DICOM", EXPORT_AGAIN)
    if "TransferSyntaxUID" not in data.file_meta:  # Old systems write the bare data set.
        is_implicit = data.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        data.file_meta.TransferSyntaxUID = syntax
    return data


def shared_comment(paths: Sequence[Path]) -> str:
    """Return the ImageComments that all of these files have, or nothing if any differs."""
    comments = set()
    for path in paths:
        with parsing(path):
            comments.add(str(open_dataset(path, pixels=False).get("ImageComments") or ""))
        if "" in comments or len(comments) > 1:
            return ""
    return comments.pop()


def _pixels_alone(data: Dataset) -> Dataset:
    """Copy a file's pixel data without its rescaling and without the patient's attributes."""
    bare = Dataset({data[tag].tag: data[tag] for tag in _PIXEL_TAGS if tag in data})
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = uid.generate_uid()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = data.file_meta.TransferSyntaxUID
    return bare


def _decompressed(subject: Path, files: Sequence[Dataset], counts: Sequence[int]) -> np.ndarray:
    """Decode compressed pixels with ITK's GDCM, which has every JPEG under a permissive licence."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{index}.dcm") for index in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            pydicom.dcmwrite(path, _pixels_alone(data), enforce_file_format=True)
        size = (files[0].Columns, files[0].Rows, sum(counts))
        return itk.read_voxels(subject, paths, itk.DICOM_CODEC, size)[0]


def stored_frames(subject: Path, files: dict[Path, Dataset]) -> list[np.ndarray]:
    """Each file's values before rescaling, as (frame, row, column). All have one frame size."""
    found, compressed = {}, {}
    for path, data in files.items():
        with parsing(path):
            if data.file_meta.TransferSyntaxUID.is_compressed:
                compressed[path] = int(data.get("NumberOfFrames") or 1)
            else:
                found[path] = pydicom.pixels.pixel_array(data).reshape(-1, data.Rows, data.Columns)
    if compressed:
        with parsing(subject):
            counts = list(compressed.values())
            frames = _decompressed(subject, [files[path] for path in compressed], counts)
        found |= dict(zip(compressed, np.split(frames, np.cumsum(counts)[:-1]), strict=True))
    return [found[path] for path in files]
