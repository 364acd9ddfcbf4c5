"""Read a folder's DICOM series through ITK, for a run whose `ReadingRules` do not sort DICOM.

Each folder stands alone, every modality is taken, and ITK applies the rescaling.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.data.findings import no_orientation
from unet3d.data.formats import itk
from unet3d.structs import Volume


def _numbers(header: dict[str, Any], tag: str, count: int) -> np.ndarray | None:
    try:
        values = np.array([float(part) for part in header.get(tag, "").split("\\")])
    except ValueError:
        return None
    return values if len(values) == count and np.isfinite(values).all() else None


def read_series(folder: Path, files: Sequence[Path]) -> Volume:
    """Few checks are needed, since the run's split holds a digest of what it accepted."""
    headers = itk.read_headers(folder, files, itk.DICOM_CODEC)
    for file, header in zip(files, headers, strict=True):
        itk.check_header(file, header)
    size, affine = itk.size_and_affine(headers[0])
    if len(files) == 1:  # One multi-frame file.
        return Volume(itk.read_voxels(folder, files, itk.DICOM_CODEC, size), affine)
    tags = {"position": 3, "orientation": 6, "pixel_spacing": 2}
    values = [[_numbers(header, *tag) for header in headers] for tag in tags.items()]
    if any(each is None for column in values for each in column):
        raise no_orientation(folder, "a slice lacks its position, orientation or pixel spacing")
    positions, orientations, pixels = map(np.array, values)
    along_row, along_column = orientations[0].reshape(2, 3)
    order = np.argsort(positions @ np.cross(along_row, along_column))
    positions, size[2] = positions[order], len(files)
    step = (positions[-1] - positions[0]) / (len(files) - 1)
    affine[:3] = np.stack(
        [along_row * pixels[0, 1], along_column * pixels[0, 0], step, positions[0]], 1
    )
    voxels = itk.read_voxels(folder, [files[index] for index in order], itk.DICOM_CODEC, size)
    return Volume(voxels, itk.LPS_TO_RAS @ affine)
