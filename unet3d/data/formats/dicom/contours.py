"""Fill the contours of an RT structure set, and place the segments of a DICOM segmentation."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from pydicom.dataset import Dataset
from scipy import ndimage

from unet3d.data.findings import UnusableError, check_dimensions
from unet3d.data.formats.dicom.files import open_dataset, parsing
from unet3d.data.formats.dicom.headers import (
    Frame,
    closed_contours,
    frames_of,
    header_of,
    structure_names,
)
from unet3d.data.formats.dicom.series import Series
from unet3d.data.formats.itk import LPS_TO_RAS
from unet3d.data.geometry.grid import spacing_of
from unet3d.structs import Volume

_SEGMENT = "SegmentIdentificationSequence"
_THICKEST_MM = 10.5
_ON_CENTRE = 0.03  # Of a pixel. It allows for points that were rounded to 0.01 mm.
_FLAT = 0.2  # Of a slice's step. Points that differ by less in depth lie in one plane.


def fill(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centres are inside an odd number of (column, row) polygons.

    So a contour within another is a hole, however the tool that drew it says so.
    """
    height, width = shape
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    rows = np.arange(height)
    edge, row = np.nonzero((starts[:, 1, None] <= rows) != (ends[:, 1, None] <= rows))
    (x, y), (run, rise) = starts[edge].T, (ends - starts)[edge].T
    crossings = np.zeros((height, width + 1), np.uint8)
    np.add.at(crossings, (row, np.ceil(x + (row - y) * run / rise).clip(0, width).astype(int)), 1)
    return crossings.cumsum(axis=1, dtype=np.uint8)[:, :-1] % 2 == 1


def _fill_with_outline(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Like `fill`, for corners that are pixels' centres. The pixels on the outline count too."""
    corners = [np.rint(polygon).astype(int) for polygon in polygons]
    inside, starts = fill(corners, shape), np.concatenate(corners)
    edges = np.concatenate([np.roll(each, -1, axis=0) for each in corners]) - starts
    counts = np.maximum(np.gcd(*edges.T), 1)  # Of the centres on an edge, without its end.
    for step in range(min(counts.max(), 2 * max(shape))):
        columns, rows = (starts + edges // counts[:, None] * step)[step < counts].T
        is_in_slice = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
        inside[rows[is_in_slice], columns[is_in_slice]] = True
    return inside


def _runs_through_centres(contours: Sequence[np.ndarray], scan: Volume) -> bool:
    """Tools that trace a mask, as rt-utils does, join the centres of its edge voxels."""
    polygons = _in_voxels(contours, scan.affine)
    corners = np.concatenate(polygons)[:, :2]
    is_flat = all(np.ptp(each[:, 2]) < _FLAT for each in polygons)
    return is_flat and bool(np.abs(corners - np.rint(corners)).max() < _ON_CENTRE)


def _in_voxels(contours: Sequence[np.ndarray], affine: np.ndarray) -> list[np.ndarray]:
    inverse = np.linalg.inv(affine)
    return [nib.affines.apply_affine(inverse, points) for points in contours]


def _own_planes(depths: np.ndarray, thickness: float, widest: float) -> np.ndarray:
    """The planes of a structure that was drawn on other slices, and empty ones where it ends."""
    planes = np.sort(depths)
    planes = planes[np.diff(planes, prepend=-np.inf) > _FLAT]
    gaps = np.diff(planes, prepend=-np.inf, append=np.inf)
    usual = np.where(gaps <= widest, gaps, 0)
    beside = np.maximum(np.roll(usual, 1), np.roll(usual, -1))
    is_end = (gaps > widest) | ((beside > 0) & (gaps > 1.5 * beside))
    reach = np.where(beside > 0, beside, thickness)
    return np.r_[planes, (planes - reach[:-1])[is_end[:-1]], (planes + reach[1:])[is_end[1:]]]


def _planes(depths: np.ndarray, scan: Volume, is_its_own: bool) -> np.ndarray:
    """The scan's slices if the structure lies on them, with an empty plane beyond each end."""
    places = scan.places if isinstance(scan, Series) else np.arange(scan.shape[0])
    within = depths[(depths > -0.5) & (depths < scan.shape[0] - 0.5)]
    if is_its_own and (np.abs(within[:, None] - places).min(axis=1) < _FLAT).all():
        return np.r_[-1, places, scan.shape[0]]
    return _own_planes(depths, 1, _THICKEST_MM / spacing_of(scan.affine)[0])


def _stacked(
    depths: np.ndarray,
    planes: np.ndarray,
    shape: Sequence[int],
    draw: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Each slice shows the nearest plane. `draw` gets the places in `depths` that lie in one."""
    drawn, nearest = (
        np.abs(each[:, None] - planes).argmin(axis=1)
        for each in (depths, np.arange(shape[0]) + 1e-3)
    )
    inside = np.zeros((1, *shape), np.uint8)
    for plane in np.intersect1d(drawn, nearest):
        inside[0, nearest == plane] = draw(np.flatnonzero(drawn == plane))
    return inside


def _grid_along(contours: Sequence[np.ndarray], step: float) -> tuple[np.ndarray, list[int]]:
    """A grid around the contours whose slices are parallel to them."""
    widest = max(contours, key=lambda points: np.ptp(points, axis=0).sum())
    axes = np.linalg.svd(widest - widest.mean(axis=0), full_matrices=False)[2]
    along = np.concatenate(contours) @ axes.T
    margin = [step, step, _THICKEST_MM]
    low, high = along.min(axis=0) - margin, along.max(axis=0) + margin
    affine = nib.affines.from_matvec(axes.T * step, low @ axes)
    return affine, (np.ceil((high - low) / step).astype(int) + 1)[::-1].tolist()


def _structure(
    path: Path, contours: Sequence[np.ndarray], scan: Volume, is_its_own: bool, is_traced: bool
) -> Volume:
    affine, shape, spacing = scan.affine, list(scan.shape), spacing_of(scan.affine)
    is_oblique = max(np.ptp(each[:, 2]) for each in _in_voxels(contours, affine)) >= _FLAT
    if is_oblique:  # To the scan's slices, so fill them on a finer grid of their own.
        step = max(min(spacing) / 2, np.ptp(np.concatenate(contours), axis=0).max() / 400)
        affine, shape = _grid_along(contours, step)
        check_dimensions(path, shape)
    polygons = _in_voxels(contours, affine)
    depths = np.array([polygon[:, 2].mean() for polygon in polygons])
    if is_oblique:
        planes = _own_planes(depths, spacing[0] / step, _THICKEST_MM / step)
    else:
        planes = _planes(depths, scan, is_its_own)

    def draw(places: np.ndarray) -> np.ndarray:
        filler = _fill_with_outline if is_traced else fill
        return filler([polygons[at][:, :2] for at in places], shape[1:])

    return Volume(_stacked(depths, planes, shape, draw), affine)


def _points(contour: Dataset) -> np.ndarray:
    """Return a contour's points in RAS. With explicit VR, over 64 kB are stored as plain bytes."""
    values = contour.get("ContourData") or ()
    values = values.strip(b" \0").split(b"\\") if isinstance(values, bytes) else values
    return np.array([*map(float, values)]).reshape(-1, 3) * (-1, -1, 1)


def _contoured(
    path: Path,
    data: Dataset,
    names: dict[int, str],
    scan: Volume,
    is_its_own: bool,
) -> Iterator[tuple[str, Volume]]:
    contours = defaultdict(list)
    for number, _, contour in closed_contours(data):
        if number in names and len(points := _points(contour)):
            contours[number].append(points)
    for number, own in contours.items():
        is_traced = _runs_through_centres(own, scan)
        # One or two points enclose nothing, but a traced voxel or row has no more.
        if drawn := [points for points in own if is_traced or len(points) >= 3]:
            yield names[number], _structure(path, drawn, scan, is_its_own, is_traced)


def _into_scan(frame: Frame, scan: Volume) -> np.ndarray:
    """The (3, 3) matrix from a frame's (column, row, 1) to the scan's (width, height, depth)."""
    axes = np.reshape(frame.orientation or (), (2, 3)) * np.array(frame.pixel_spacing)[::-1, None]
    columns = np.c_[np.r_[axes, [frame.position]], [0, 0, 1]].T
    return (np.linalg.inv(scan.affine) @ LPS_TO_RAS @ columns)[:3]


def _on_slices(
    frames: list[tuple[np.ndarray, np.ndarray]], scan: Volume, is_its_own: bool
) -> Volume:
    """Frame by frame, since a tilted or uneven series has no even grid of them."""
    depths = np.array([matrix[2, 2] for _, matrix in frames])

    def placed(inside: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        back = np.linalg.inv(np.r_[matrix[:2], [[0, 0, 1]]])
        grid = (back[1::-1, 1::-1], back[1::-1, 2] + 1e-3, scan.shape[1:])
        return ndimage.affine_transform(inside, *grid, order=0, mode="grid-constant")

    def draw(places: np.ndarray) -> np.ndarray:
        return np.max([placed(*frames[at]) for at in places], axis=0)

    return Volume(
        _stacked(depths, _planes(depths, scan, is_its_own), scan.shape, draw), scan.affine
    )


def _full_value(segmentation: Any) -> int:
    """Return the stored value of a voxel that lies wholly, or surely, in a segment."""
    stated = segmentation.get("MaximumFractionalValue") or 1
    if segmentation.SegmentationType != "FRACTIONAL":
        return 1
    # Some viewers save a binary mask as 0 and 1, and still state a maximum of 255.
    numbers = range(1, int(segmentation.NumberOfFrames) + 1)
    return stated if any(segmentation.get_stored_frame(n).max() > 1 for n in numbers) else 1


def _segmented(
    data: Dataset, names: dict[int, str], scan: Volume, is_its_own: bool
) -> Iterator[tuple[str, Volume]]:
    from highdicom.seg import Segmentation  # Slow to import.

    segmentation = Segmentation.from_dataset(data, copy=False)
    matrices = [_into_scan(frame, scan) for frame in frames_of(data)]
    is_oblique = np.abs(matrices[0][2, :2]) @ (data.Columns, data.Rows) >= _FLAT
    half = _full_value(segmentation) / 2
    is_label_map = data.SegmentationType == "LABELMAP"
    shared = data.SharedFunctionalGroupsSequence[0]
    for number, name in names.items():
        if is_oblique:
            volume = segmentation.get_volume(segment_numbers=[number], rescale_fractional=False)
            inside = (volume.array[..., 0] >= half).astype(np.uint8)
            yield name, Volume(inside[None], LPS_TO_RAS @ volume.affine[:, [2, 1, 0, 3]])
            continue
        frames = []
        for at, group in enumerate(data.PerFrameFunctionalGroupsSequence):
            told = group.get(_SEGMENT) or shared.get(_SEGMENT)
            if is_label_map or not told or told[0].ReferencedSegmentNumber == number:
                values = segmentation.get_stored_frame(at + 1)
                marked = values == number if is_label_map or not told else values >= half
                if marked.any():
                    frames.append((marked.view(np.uint8), matrices[at]))
        if frames:
            yield name, _on_slices(frames, scan, is_its_own)


def read_structures(
    path: Path, wanted: Collection[str], scan: Volume
) -> Iterator[tuple[str, Volume]]:
    """Each structure's name and binary mask. `scan` is on its file's own axes."""
    with parsing(path):
        data = open_dataset(path)
        names = {number: name for number, name in structure_names(data).items() if name in wanted}
        header, is_its_own = header_of(data), True
        if isinstance(scan, Series) and header.references:
            is_its_own = not scan.uids.isdisjoint(header.references)
            if not is_its_own and header.frame_of_reference != scan.frame_of_reference:
                found = "was drawn on another series than its scan, in another frame of reference"
                raise UnusableError("bad-mask", path, found, "Name this scan's own")
        if "SegmentSequence" in data:
            yield from _segmented(data, names, scan, is_its_own)
        else:
            yield from _contoured(path, data, names, scan, is_its_own)
