"""Slices for a paper: all in one window and at one scale, with a scale bar, and with no name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from unet3d.data.geometry.grid import centred_affine
from unet3d.evaluation.privacy.memorisation import Match
from unet3d.evaluation.report.figure_files import ALARM, PaperFigure
from unet3d.evaluation.scans import Scan, evenly
from unet3d.reports.montage import display_window, planes
from unet3d.structs import Geometry, Volume

_PLANES = ("Axial", "Coronal", "Sagittal")
_COLUMNS = 8
_WIDTH = 7.0  # Inches, as both columns of a journal have.
_LEFT, _LINE = 0.55, 0.25  # Room for the rows' titles, and for a line of text.
_TEXT = {"size": 8, "ha": "center", "va": "center"}


@dataclass(frozen=True)
class Panel:
    scan: Scan
    plane: int


@dataclass(frozen=True)
class Group:
    """Columns of panels under one title."""

    title: str
    columns: Sequence[Sequence[Panel]]
    colour: str = "black"


def _millimetres(scan: Scan, geometry: Geometry) -> np.ndarray:
    """Return a scan's size. Scans that were resized to one shape keep their own."""
    if scan.case:
        return np.multiply(scan.case.shape(), scan.case.spacing)
    return np.multiply(geometry.shape, geometry.spacing)


def _slice(panel: Panel, geometry: Geometry, pixels_a_mm: float) -> Image.Image:
    size = _millimetres(panel.scan, geometry)
    depth, height, width = (size / geometry.shape).tolist()
    volume = Volume(panel.scan.load()[None], centred_affine(geometry.shape, (depth, height, width)))
    return planes(volume, display_window(geometry), round(size.max() * pixels_a_mm))[panel.plane]


def bar_length(most: float) -> float:
    """Return the largest of 1, 2, 5, 10, 20 and so on that is no longer than `most`."""
    power = 10.0 ** math.floor(math.log10(most))
    return max(step * power for step in (1, 2, 5) if step * power <= most)


def _plate(groups: Sequence[Group], row_titles: Sequence[str], geometry: Geometry) -> Figure:
    panels = [panel for group in groups for column in group.columns for panel in column]
    longest = max(_millimetres(panel.scan, geometry).max() for panel in panels)
    side = int(np.clip(5 * max(geometry.shape), 80, 400))
    gap, scale = side // 40, side / longest
    columns = [[_slice(p, geometry, scale) for p in each] for g in groups for each in g.columns]
    width = max(picture.width for column in columns for picture in column) + gap
    heights = [max(picture.height for picture in row) + gap for row in zip(*columns, strict=True)]
    numbers = [number for number, group in enumerate(groups) for _ in group.columns]
    lefts = width * np.arange(len(columns)) + 3 * gap * np.array(numbers)
    tops = np.cumsum([0, *heights])
    sheet = Image.new("L", (lefts[-1] + width - gap, tops[-1] - gap), 255)
    for left, column in zip(lefts, columns, strict=True):
        for top, height, picture in zip(tops, heights, column, strict=False):
            room = (width - gap - picture.width) // 2, (height - gap - picture.height) // 2
            sheet.paste(0, (left, top, left + width - gap, top + height - gap))
            sheet.paste(picture, (left + room[0], top + room[1]))

    dpi = round(max(sheet.width, 5 * side) / (_WIDTH - _LEFT))
    indent, margin = round(_LEFT * dpi), round(_LINE * dpi)
    whole = np.array([_WIDTH * dpi, sheet.height + 3 * margin])
    figure = Figure(tuple(whole / dpi), dpi)
    axes = figure.add_axes((0, 0, 1, 1))  # One unit is one pixel of the sheet, and of the PNG.
    axes.imshow(sheet, cmap="gray", vmin=0, vmax=255, interpolation="none", aspect="auto")
    axes.set(xlim=(-indent, whole[0] - indent), ylim=(whole[1] - margin, -margin))
    axes.set_axis_off()
    for number, group in enumerate(groups):
        middle = lefts[np.equal(numbers, number)].mean() + width / 2
        axes.text(middle, -margin / 2, group.title, _TEXT, color=group.colour)
    for title, top, height in zip(row_titles, tops, heights, strict=False):
        axes.text(-indent / 2, top + height / 2, title, _TEXT)
    length, below = bar_length(longest / 2), sheet.height + margin / 2
    axes.plot([0, length * scale], [below, below], "black", linewidth=2, solid_capstyle="butt")
    (low, high), unit = display_window(geometry), geometry.modality.unit
    note = f"  {length:g} mm. Middle slices, from {low:g} (black) to {high:g} {unit} (white)."
    axes.text(length * scale, below, note, _TEXT, ha="left")
    return figure


def sides_plate(sides: Mapping[str, Sequence[Scan]], geometry: Geometry) -> list[PaperFigure]:
    """Show a few scans of each side that has any, in three planes. They are not picked by looks."""
    sides = {title: scans for title, scans in sides.items() if scans}
    groups, shows = [], []
    for title, scans in sides.items():
        shown = [scans[at] for at in evenly(len(scans), max(_COLUMNS // len(sides), 1))]
        groups.append(Group(title, [[Panel(scan, at) for at in range(3)] for scan in shown]))
        shows += [scan.origin for scan in shown]
    draw = partial(_plate, groups, _PLANES, geometry)
    return [PaperFigure("samples", draw, shows)] if groups else []


def pairs_plate(pairs: Sequence[tuple[Match, Scan, Scan]], geometry: Geometry) -> PaperFigure:
    """Show each sample above the known scan that is nearest to it."""
    groups = []
    for match, *scans in pairs:
        title = "Copy" if match.is_sure else "Flagged" if match.flagged else "Ratio"
        column, colour = [Panel(scan, 0) for scan in scans], ALARM if match.flagged else "black"
        groups.append(Group(f"{title} {match.ratio:.2f}", [column], colour))
    draw = partial(_plate, groups, ("Sample", "Nearest\nreal"), geometry)
    return PaperFigure("nearest-pairs", draw, [scan.origin for _, *own in pairs for scan in own])
