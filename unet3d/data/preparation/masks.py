"""Read a case's label mask, and find the labels that `data.crop` names."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from unet3d.data.findings import UNPLACED, UnusableError, show_shape
from unet3d.data.formats import slicer
from unet3d.data.formats.dicom import contours
from unet3d.data.formats.files import reading, stem_of
from unet3d.data.formats.nifti import Scaled
from unet3d.data.formats.volumes import read_origin, read_volume
from unet3d.data.geometry.framing import box_around
from unet3d.data.geometry.grid import is_placeholder, spacing_of, to_ras
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.preparation.checks import check_grid, value_range
from unet3d.origin import Origin
from unet3d.runtime.errors import InputError
from unet3d.structs import Case, Shape, Structures, Volume

ANY_LABEL = "mask"
BODY = "body"
_ROUNDING = 0.01
_SAME_GRID_VOXELS = 0.75  # Some tools put the origin at a voxel's corner, half a voxel off.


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
        raise InputError(
            f"data.crop is {crop!r}, as set by you or by --insert, and no mask has that label. "
            f"Use a label's number, or one of: {names}."
        )
    return by_name[crop.casefold()]


def mask_files(case: Case, names: Sequence[str]) -> list[Path]:
    """The label map, or from a folder of structures those that are named."""
    if case.structures:
        return list(case.structures.files)
    if case.mask is None or not case.mask.is_dir():
        return [case.mask] if case.mask else []
    structures = {stem_of(path): path for path in sorted(case.mask.iterdir())}
    for name in names:
        if name not in structures:
            fix = "Give data.crop and data.labels the file names of structures"
            raise UnusableError("no-structure", case.mask, f"has no mask named {name!r}", fix)
    return [structures[name] for name in names]


def mask_origin(case: Case) -> Origin:
    """Return the origin of a case's labels. Labels of several origins count as a patient's."""
    files = case.structures.files if case.structures else [case.mask]
    first, *others = (read_origin(file) if file else Origin() for file in files)
    return first if all(other == first for other in others) else Origin()


def merge_structures(structures: Iterator[Volume]) -> Volume:
    """Number them from 1. Where they overlap, the later one wins."""
    merged = next(structures)
    labels = (merged.voxels > 0).astype(np.uint16)
    for value, structure in enumerate(structures, 2):
        placed = resample_labels(structure, merged.affine, merged.shape)
        labels[placed.voxels > 0] = value
    return Volume(labels, merged.affine)


def _structures_in(file: Path, names: Sequence[str], scan: Volume) -> Iterator[tuple[str, Volume]]:
    with reading(file):
        if stem_of(file) is None:
            yield from contours.read_structures(file, names, scan)
        else:
            yield from slicer.read_structures(file, names)


def draw_structures(own: Structures, scan: Volume) -> Volume:
    """A label map on the scan's grid, which has its file's own axes."""
    values, voxels = dict(zip(own.names, own.values, strict=True)), dict[int, np.ndarray]()
    is_drawn = False
    wanted = own.names
    for file in own.files:  # The first that has a structure gives it.
        found = set()
        for name, structure in _structures_in(file, wanted, scan):
            found.add(name.casefold())
            check_grid(file, structure)
            # Contours that were filled on the scan's own grid had points, even if it is empty.
            is_drawn |= structure.affine is scan.affine or bool(structure.voxels.any())
            if structure.affine is not scan.affine:
                structure = resample_labels(structure, scan.affine, scan.shape)
            # As indices, since a plan can hold a hundred structures.
            places, value = np.flatnonzero(structure.voxels), values[name]
            voxels[value] = np.union1d(voxels[value], places) if value in voxels else places
        wanted = tuple(name for name in wanted if name.casefold() not in found)
    labels = np.zeros((1, *scan.shape), np.min_scalar_type(max(own.values)))
    for value in sorted(voxels, key=lambda v: (0 if own.later_wins else -len(voxels[v]), v)):
        labels.flat[voxels[value]] = value
    if is_drawn and not labels.any():
        fix = "Check that it was drawn on this scan"
        raise UnusableError("bad-mask", own.files[0], "lies outside its scan", fix)
    return Volume(labels, scan.affine)


def with_values_merged(mask: Volume, merged: Sequence[tuple[int, int]]) -> Volume:
    if not merged:
        return mask
    table = np.arange(2**16, dtype=np.uint16)
    table[[value for value, _ in merged]] = [value for _, value in merged]
    return Volume(table.astype(mask.voxels.dtype)[mask.voxels], mask.affine)


def label_values(mask: Volume) -> list[int]:
    counts = sum(np.bincount(plane.ravel(), minlength=2**16) for plane in mask.voxels[0])
    return np.flatnonzero(counts).tolist()


def check_overlap(subject: object, mask: Volume, scan: Volume) -> None:
    labelled = mask.voxels[0] > 0
    if box_around(labelled if labelled.any() else ~labelled, mask.affine, scan) is None:
        fix = "Check that it is this scan's mask, and that it was saved with the scan's affine"
        raise UnusableError("bad-mask", subject, "lies outside its scan", fix)


def _show_grid(volume: Volume) -> str:
    spacing = " x ".join(f"{each:.4g}" for each in spacing_of(volume.affine)[::-1])
    origin = ", ".join(f"{each:.1f}" for each in volume.affine[:3, 3])
    return f"{spacing} mm from ({origin}) in {''.join(nib.aff2axcodes(volume.affine))}"


def _displacement(mask: Volume, scan: Volume) -> float:
    """Return how far a voxel of the mask lies from the scan's of the same index, at most."""
    corners = [*product(*((0, size - 1) for size in mask.shape[::-1]))]
    placed = nib.affines.apply_affine(np.linalg.inv(scan.affine) @ mask.affine, corners)
    return float(np.abs(placed - corners).max())


def _cause_of_shape(mask: Shape, scan: Shape) -> str:
    """Say what was likely done to a mask that kept its scan's header."""
    sizes = [(own, full) for own, full in zip(mask, scan, strict=True) if own != full]
    factor = round(max(sizes[0]) / min(sizes[0]))
    is_scaled = factor > 1 and all(abs(max(each) / factor - min(each)) < 1 for each in sizes)
    if mask[1:] == scan[1:]:
        count = abs(scan[0] - mask[0])
        cause = f"{count} slices are missing" if mask < scan else f"it has {count} slices too many"
        return f"{cause}, or it was resized" if is_scaled else cause
    if is_scaled:
        return f"it was resized by a factor of {factor}, and kept the scan's spacing"
    change = "cropped" if all(own < full for own, full in sizes) else "padded"
    return f"it was {change} and kept the scan's origin, or resized and kept its spacing"


def _grid_conflict(path: object, mask: Volume, scan: Volume) -> UnusableError | None:
    """A mask must have both its scan's shape and its header, or neither, as a true crop has."""
    turned, reference = to_ras(mask), to_ras(scan)
    is_aligned = turned.shape == reference.shape
    if is_aligned and _displacement(turned, reference) <= _SAME_GRID_VOXELS:
        return None
    sizes = f"{show_shape(mask.shape[::-1])} voxels, and its scan {show_shape(scan.shape[::-1])}"
    by_header = "if its header is right, set data.mask_alignment=world"
    fix = f"If it was drawn on the scan voxel by voxel, set data.mask_alignment=index; {by_header}"
    if sorted(mask.shape) != sorted(scan.shape):
        extent = np.multiply(reference.shape, spacing_of(reference.affine))
        is_bare = is_placeholder(mask.affine) and not is_placeholder(scan.affine)
        if is_bare and not np.allclose(turned.shape, extent, rtol=0.1):
            found = (
                f"has a placeholder for a header, with voxels of 1 mm at the origin, and {sizes}"
            )
        elif _displacement(mask, scan) > _SAME_GRID_VOXELS:
            return None
        else:
            found = f"has its scan's header, but {sizes}: {_cause_of_shape(mask.shape, scan.shape)}"
        fix = f"Export it again on the scan's grid, or give it a header of its own; {by_header}"
        return UnusableError("mask-shape", path, found, fix)
    if mask.shape != scan.shape and not is_aligned:
        found = f"is transposed, with its axes in another order than its scan's: it has {sizes}"
        if mask.shape[::-1] != scan.shape:
            fix = f"Save it with the scan's order of axes; {by_header}"
        return UnusableError("mask-grid", path, found, fix)
    own, wanted = _show_grid(mask), _show_grid(scan)
    found = f"has its scan's shape, but lies at {own}, and the scan at {wanted}"
    if own == wanted:
        found = f"has its scan's shape and origin, but is turned or sheared against it, at {own}"
    if box_around(np.ones(turned.shape, bool), turned.affine, reference) is None:
        found = f"lies outside its scan. It {found}"
    return UnusableError("mask-grid", path, found, fix)


def align_mask(
    path: object, mask: Volume, scan: Volume, alignment: str
) -> tuple[Volume, UnusableError | None]:
    """Both are on their files' axes. Return the RAS mask, and any doubt about its grid."""
    if _grid_conflict(path, mask, scan) is None:
        return to_ras(mask), None
    if alignment == "index" and mask.shape == scan.shape:
        mask = Volume(mask.voxels, scan.affine)
    elif alignment == "index" and mask.shape[::-1] == scan.shape:
        # As when an array from SimpleITK is saved with nibabel.
        mask = Volume(mask.voxels[0].T[None], scan.affine)
    return to_ras(mask), _grid_conflict(path, mask, scan)


def read_stored_mask(path: Path, scan: Volume, trust: str, alignment: str) -> Volume:
    """A mask whose format holds no orientation can only take its scan's."""
    try:
        return as_labels(path, read_volume(path, trust=trust))
    except UnusableError as error:
        if (finding := error.finding).code != "no-orientation":
            raise
    if alignment != "index":
        fix = "If it was drawn on the scan voxel by voxel, set data.mask_alignment=index"
        raise UnusableError(finding.code, path, finding.found, fix)
    return as_labels(path, Volume(read_volume(path, UNPLACED).voxels, scan.affine))


def as_labels(path: object, stored: Volume) -> Volume:
    """Return whole, unsigned labels on the same axes."""
    check_grid(path, stored)
    voxels = stored.voxels
    low, high = value_range(path, voxels)
    is_float = voxels.dtype.kind == "f"
    # Labels that were saved as scaled integers are off by up to half a stored step.
    step = stored.step if isinstance(stored, Scaled) and stored.step < 1 else 0
    allowed = max(_ROUNDING, 0.501 * step)
    odd = (each[np.abs(each - np.rint(each)) > allowed] for each in voxels[0] if is_float)
    example = next((f", such as {each[0]:.5g}" for each in odd if len(each)), "")
    if example or low < -allowed or high > np.iinfo(np.uint16).max:
        found = f"its values, {low:.5g} to {high:.5g}, are not all whole numbers from 0 to 65535"
        fix = "Give the label map, not a scan or probabilities"
        raise UnusableError("bad-mask", path, found + example, fix)
    labels = (np.rint(voxels) if is_float else voxels).astype(
        np.uint8 if high < 255.5 else np.uint16
    )
    return Volume(labels, stored.affine)


def parts_touching(mask: Volume, label: int | None, region: Volume) -> Volume | None:
    """Return the connected parts of a label, or of all labels, that a region touches, if any."""
    labels = mask.voxels[0]
    parts, _ = ndimage.label(labels > 0 if label is None else labels == label, np.ones((3, 3, 3)))
    under = parts[resample_labels(region, mask.affine, mask.shape).voxels[0] > 0]
    touched = np.isin(parts, np.unique(under[under > 0]))
    return Volume(mask.voxels * touched, mask.affine) if touched.any() else None


def drop_unseen_parts(mask: Volume, affine: np.ndarray, shape: Shape) -> Volume:
    """Give each connected part that a grid misses the label that the grid has there."""
    labels = mask.voxels[0]
    numbers = np.arange(1, labels.size + 1, dtype=np.uint32).reshape(mask.voxels.shape)
    hit = np.zeros(labels.size + 1, bool)
    hit[resample_labels(Volume(numbers, mask.affine), affine, shape).voxels] = True
    hit, unseen = hit[1:].reshape(labels.shape), np.zeros(labels.shape, bool)
    for value, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            parts, _ = ndimage.label(labels[box] == value, np.ones((3, 3, 3)))
            unseen[box] |= ~np.isin(parts, [0, *np.unique(parts[hit[box]])])
    if not unseen.any():
        return mask
    coarse = resample_labels(resample_labels(mask, affine, shape), mask.affine, mask.shape)
    return Volume(np.where(unseen, coarse.voxels, labels), mask.affine)
