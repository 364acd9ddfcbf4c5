"""Open one input image or mask, whether it is a file, an image in memory or a bare array."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from unet3d.data.findings import UnusableError
from unet3d.data.formats import itk, slicer
from unet3d.data.formats.files import reading, stem_of
from unet3d.data.formats.nifti import contradiction, from_nibabel
from unet3d.data.formats.records import labels_path_of
from unet3d.data.formats.volumes import read_origin, read_scan, read_volume
from unet3d.data.geometry.grid import on_grid, to_ras
from unet3d.data.layouts.dicom import only_series, series_in
from unet3d.data.modality import Units
from unet3d.data.preparation import checks, masks
from unet3d.data.preparation.preprocess import Preprocessing, as_declared
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.prompt import Image
from unet3d.runtime.errors import InputError
from unet3d.structs import REGION, Geometry, Structures, Volume


@dataclass(frozen=True)
class Input:
    subject: object  # What to call it in a message.
    volume: Volume  # On its own axes, with its origin.
    is_array: bool = False  # It has no position of its own, and lies on the model's grid.
    is_in_units: bool = False  # Its values are HU or RU, however the training files were stored.
    unknown_segments: tuple[str, ...] = ()  # The names in a mask for which there is no label.


def _from_array(subject: str, array: object, geometry: Geometry) -> Volume:
    voxels = array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)
    fits = voxels.shape in (geometry.shape, (1, *geometry.shape))
    if not fits or voxels.dtype.kind not in "biuf":
        raise InputError(
            f"{subject} is an array of {voxels.dtype} with the shape {voxels.shape}. An array must "
            f"hold numbers on the model's grid, (depth, height, width) = {geometry.shape}. For any "
            "other grid, give a file or a nibabel image, which says where its voxels lie."
        )
    if voxels.dtype == bool:
        voxels = voxels.astype(np.uint8)
    return on_grid(voxels.reshape(1, *geometry.shape), geometry)


def _read_path(path: Path, trust: str) -> Volume:
    if (doubt := contradiction(path, trust)) and doubt.fatal:
        raise UnusableError(doubt.code, path, doubt.found, "Mend its header")
    if not path.is_dir():
        return read_volume(path, trust=trust)
    return read_scan(only_series(series_in(path), "not-3d", path))


def open_image(name: str, image: Image, geometry: Geometry, trust: str) -> Input:
    if isinstance(image, str | os.PathLike):
        return Input(image, _read_path(Path(image).expanduser(), trust))
    subject = f"The {name}"
    if isinstance(image, Volume):
        if image.voxels.ndim != 4:
            raise InputError(f"{subject}'s voxels must have the shape (1, depth, height, width).")
        return Input(subject, image, is_in_units=isinstance(image, Sample))
    if isinstance(image, nib.spatialimages.SpatialImage):
        return Input(subject, from_nibabel(subject, image, trust))
    return Input(subject, _from_array(subject, image, geometry), is_array=True, is_in_units=True)


def checked_scan(scan: Input, settings: Preprocessing) -> tuple[Volume, Units]:
    """Return a scan on its own axes, and the way from its values to HU or RU."""
    stored = scan.volume if scan.is_in_units else as_declared(scan.volume, settings)
    upright = to_ras(stored)
    checks.check_values(
        scan.subject,
        upright.voxels[0],
        slope=1,
        intercept=0,
        check_hu=settings.check_hu and not scan.volume.origin.is_sample,
        expected=settings.modality,
        is_declarable=False,
    )
    return stored, Units.of(upright, settings.modality)


def _labels_of(sample: Sample, subject: str) -> Input:
    labels = np.asarray(sample.labels)
    if labels.ndim not in (3, 4):
        raise InputError(f"{subject} must have the shape (1, depth, height, width).")
    labels = labels[None] if labels.ndim == 3 else labels
    return Input(subject, Volume(labels, sample.affine, origin=sample.origin))


def _open_segments(path: Path, labels: Mapping[str, int]) -> Input | None:
    """Match Slicer's segments by name, as training does, since each file numbers them anew."""
    values = {name.casefold(): value for name, value in labels.items()}
    with reading(path):
        names = [name for name, _, _ in slicer.segments_of(path)]
        known = {name: values[name.casefold()] for name in names if name.casefold() in values}
        if not known:
            return None
        grid = itk.read_file(path, layered=True)
    mask = masks.draw_structures(Structures((path,), tuple(known), tuple(known.values())), grid)
    return Input(path, mask, unknown_segments=tuple(name for name in names if name not in known))


def open_mask(
    name: str, image: Image, labels: Mapping[str, int], geometry: Geometry, trust: str
) -> Input:
    """`labels` are the values that named segments get. A `Sample` stands for its labels."""
    if isinstance(image, Sample) and image.labels is not None and name != REGION:
        return _labels_of(image, f"The {name}")
    segments = None
    if isinstance(image, str | os.PathLike):
        segments = _open_segments(Path(image).expanduser(), labels)
    return segments or open_image(name, image, geometry, trust)


def labels_file_of(path: Path) -> Path | None:
    """Return the label map that was written with a sample, or None if `path` has none."""
    if stem_of(path) is None or not read_origin(path).is_sample:
        return None
    labels = labels_path_of(path)
    return labels if labels.is_file() else None


def open_own_labels(name: str, image: Image, geometry: Geometry, trust: str) -> Input | None:
    """Open the labels of a sample that is given as a scan or a source, if it has any."""
    if isinstance(image, Sample) and image.labels is not None:
        return _labels_of(image, f"The label map of the {name}")
    if isinstance(image, str | os.PathLike) and (file := labels_file_of(Path(image).expanduser())):
        return open_image(name, file, geometry, trust)
    return None
