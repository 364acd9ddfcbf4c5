"""The pictures of volumes in a report. Each knows the origins of what it shows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from unet3d.data.geometry.grid import centred_affine, on_grid
from unet3d.data.sample import Sample
from unet3d.evaluation.report.report import Picture, Scrollable
from unet3d.evaluation.scans import Scan, evenly, shrunk
from unet3d.origin import Origin
from unet3d.reports.montage import display_window, montage, planes
from unet3d.reports.viewer import grid_for_viewer, packed
from unet3d.structs import Geometry, Window

SHOWN = 6
_SIZE = 192
_LARGEST_SCROLLED = (64, 256, 256)
_MOST_SCROLLED_VOXELS = 12_000_000  # About as many bytes of the page.


def scan_sheet(
    caption: str,
    scans: Sequence[Scan],
    geometry: Geometry,
    labels: Mapping[str, int] = {},
    with_names: bool = True,
) -> Picture:
    """Show a few of the scans in three planes, with the outlines of these `labels`."""
    shown = [scans[at] for at in evenly(len(scans), SHOWN)]

    def draw() -> Image.Image:
        affine = centred_affine(geometry.shape, geometry.spacing)
        volumes = []
        for scan in shown:
            mask = scan.load_labels() if labels else None
            volumes.append(Sample(scan.load()[None], affine, mask.voxels if mask else None))
        names = [scan.name for scan in shown] if with_names else []
        return montage(volumes, display_window(geometry), 176, names, labels)

    return Picture(caption, draw, [scan.origin for scan in shown])


def patient_sheet(
    caption: str,
    volumes: Sequence[np.ndarray],
    geometry: Geometry,
    names: Sequence[str] = (),
    window: Window | None = None,
) -> Picture:
    """Show real scans, or what was computed from them, in three planes."""

    def draw() -> Image.Image:
        placed = [on_grid(voxels[None], geometry) for voxels in volumes]
        return montage(placed, window or display_window(geometry), _SIZE, names)

    return Picture(caption, draw, [Origin()])


def side_by_side(
    caption: str, left: Scan, right: Scan, geometry: Geometry, is_alarming: bool
) -> Picture:
    """Show the middle axial slices of two scans."""

    def draw() -> Image.Image:
        sheet = Image.new("L", (2 * _SIZE + 4, _SIZE), 40)
        for place, scan in enumerate((left, right)):
            axial = planes(on_grid(scan.load()[None], geometry), display_window(geometry), _SIZE)[0]
            corner = (place * (_SIZE + 4) + (_SIZE - axial.width) // 2, (_SIZE - axial.height) // 2)
            sheet.paste(axial, corner)
        return sheet

    return Picture(caption, draw, [left.origin, right.origin], is_alarming)


def scrollable_pairs(
    pairs: Sequence[tuple[str, Scan, Scan]], geometry: Geometry
) -> list[Scrollable]:
    """Return as many of the captioned pairs as a page has room for."""
    shape = np.minimum(geometry.shape, _LARGEST_SCROLLED).tolist()
    spacing = (np.multiply(geometry.spacing, geometry.shape) / shape).tolist()
    grid = grid_for_viewer(Geometry(shape, spacing, geometry.window, geometry.modality))
    note = "" if tuple(shape) == tuple(geometry.shape) else " Both are reduced, to fit this page."

    def scrollable(caption: str, *scans: Scan) -> Scrollable:
        def pack() -> list[str]:
            return [packed(shrunk(scan.load().astype(np.float32), shape)) for scan in scans]

        return Scrollable(caption + note, grid, pack, [scan.origin for scan in scans])

    room = _MOST_SCROLLED_VOXELS // (2 * math.prod(shape))
    return [scrollable(*pair) for pair in pairs[:room]]
