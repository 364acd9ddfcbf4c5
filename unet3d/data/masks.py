"""Read a case's label mask, and find the labels that `data.crop` names."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unet3d.data.checks import check_grid, value_range
from unet3d.data.findings import UnusableError
from unet3d.data.formats import read_volume, stem_of
from unet3d.data.grid import to_ras
from unet3d.errors import InputError
from unet3d.structs import Case, Volume

ANY_LABEL = "mask"
BODY = "body"
_ROUNDING = 0.01


def crop_label(crop: str | None, labels: Mapping[str, int], cases: list[Case]) -> int | None:
    """The value that `data.crop` stands for in label maps, or None if it names no single one."""
    if crop in (None, BODY, ANY_LABEL) or any(case.mask and case.mask.is_dir() for case in cases):
        return None
    assert crop is not None
    if crop.isdecimal():
        return int(crop)
    by_name = {name.casefold(): value for name, value in labels.items()}
    if crop.casefold() not in by_name:
        names = ", ".join([BODY, ANY_LABEL, *labels])
        raise InputError(f"data.crop is {crop!r}. Use a label's number, or one of: {names}.")
    return by_name[crop.casefold()]


def mask_file(case: Case, crop: str | None) -> Path | None:
    """Of a folder of structures, only the one that the crop names is read."""
    if case.mask is None or not case.mask.is_dir():
        return case.mask
    if crop in (None, BODY):
        return None
    structures = {stem_of(path): path for path in sorted(case.mask.iterdir())}
    if crop not in structures:
        found = f"has no mask named {crop!r}"
        raise UnusableError("no-crop", case.mask, found, "Set data.crop to a structure's file name")
    return structures[crop]


def read_mask(path: Path, trust: str) -> Volume:
    """Return whole, unsigned labels in RAS."""
    stored = read_volume(path, trust=trust)
    check_grid(path, stored)
    voxels = stored.voxels
    low, high = value_range(path, voxels)
    is_float = voxels.dtype.kind == "f"
    between = is_float and any(np.abs(each - np.rint(each)).max() > _ROUNDING for each in voxels[0])
    if between or low < -_ROUNDING or high > np.iinfo(np.uint16).max:
        found = f"its values, {low:.5g} to {high:.5g}, are not all whole numbers from 0 to 65535"
        raise UnusableError(
            "bad-mask", path, found, "Give the label map, not a scan or probabilities"
        )
    labels = (np.rint(voxels) if is_float else voxels).astype(
        np.uint8 if high < 255.5 else np.uint16
    )
    return to_ras(Volume(labels, stored.affine))
