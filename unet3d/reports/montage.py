"""Pictures of volumes in three planes, at true proportions, as a radiologist views them."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from unet3d.data.geometry.grid import spacing_of
from unet3d.runtime.console import printable
from unet3d.runtime.ownership import Ledger
from unet3d.structs import Geometry, Volume, Window

# Wide enough for bone, narrow enough to tell fat from muscle.
_DISPLAY_HU = (-300.0, 500.0)
_DISPLAY_RU = 1100
GAP = 4
BACKGROUND = (40, 40, 40)
FONT, LINE = ImageFont.load_default(13), 18


def display_window(geometry: Geometry) -> Window:
    window = geometry.window
    if not geometry.modality.is_absolute:
        return window[0], min(window[1], max(_DISPLAY_RU, window[0] + 200))
    low, high = max(window[0], _DISPLAY_HU[0]), min(window[1], _DISPLAY_HU[1])
    return (low, high) if high - low >= 200 else window


def _colour(label: int) -> tuple[int, int, int]:
    """Return a label's colour. Hues lie a golden angle apart, so neighbouring labels differ."""
    red, green, blue = colorsys.hsv_to_rgb((0.11 + 0.382 * (label - 1)) % 1, 0.85, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _outlined(picture: Image.Image, labels: np.ndarray) -> Image.Image:
    """Draw each label's outline on the picture, in its colour."""
    enlarged = Image.fromarray(labels.astype(np.int32)).resize(
        picture.size, Image.Resampling.NEAREST
    )
    inner, pixels = np.array(enlarged), np.array(picture.convert("RGB"))
    edges = ndimage.morphological_gradient(inner, footprint=ndimage.generate_binary_structure(2, 1))
    for label in np.unique(inner[inner > 0]).tolist():
        pixels[(inner == label) & (edges > 0)] = _colour(label)
    return Image.fromarray(pixels)


def _shown_slice(labels: np.ndarray | None, axis: int, size: int) -> int:
    if labels is None or labels.take(size // 2, axis).any() or not labels.any():
        return size // 2
    return int(np.count_nonzero(labels, tuple({0, 1, 2} - {axis})).argmax())


def planes(
    volume: Volume,
    window: Window,
    size: int,
    labels: np.ndarray | None = None,
    through: Sequence[int] = (),
) -> list[Image.Image]:
    """An axial, a coronal and a sagittal slice. The patient's right is on the left.

    Unless it goes `through` a given voxel, each is the middle one or, if that shows none of the
    `labels`, the one that shows most.
    """
    voxels, labels = volume.voxels[0], None if labels is None else labels[0]
    extents = np.multiply(voxels.shape, spacing_of(volume.affine))
    pictures = []
    for axis in range(3):
        at = through[axis] if through else _shown_slice(labels, axis, voxels.shape[axis])
        grey = np.interp(voxels.take(at, axis)[::-1, ::-1], window, (0, 255)).round()
        height, width = np.maximum(np.delete(extents, axis) * size / extents.max(), 1).round()
        picture = Image.fromarray(grey.astype(np.uint8))
        picture = picture.resize((int(width), int(height)), Image.Resampling.BILINEAR)
        if labels is not None:
            picture = _outlined(picture, labels.take(at, axis)[::-1, ::-1])
        pictures.append(picture)
    return pictures


def fitted(text: str, width: int) -> str:
    """Shorten a text to one line of `width` pixels. Its end is kept, since names differ there."""
    text = shown = " ".join(printable(text).split())[-100:]
    while text and FONT.getlength(shown) > width:
        text = text[1:]
        shown = f"...{text}"
    return shown


def legend(names: Mapping[str, int], width: int) -> Image.Image:
    """Each label's name in its colour."""
    words, left, line = [], GAP, 0
    for name, label in ((fitted(n, width - 2 * GAP), v) for n, v in names.items() if v):
        if left + FONT.getlength(name) > width - GAP:
            left, line = GAP, line + 1
        words.append(((left, line * LINE), name, _colour(label)))
        left += round(FONT.getlength(name)) + 4 * GAP
    picture = Image.new("RGB", (width, (line + 1) * LINE), BACKGROUND)
    for place, name, colour in words:
        ImageDraw.Draw(picture).text(place, name, colour, FONT)
    return picture


def montage(
    volumes: Sequence[Volume],
    window: Window,
    size: int = 224,
    captions: Sequence[str] = (),
    names: Mapping[str, int] = {},
) -> Image.Image:
    """Draw a column for each RAS volume, a row for each plane. `size` is a slice's longest side.

    A volume that has `labels` is outlined, and their `names` stand below.
    """
    labels = [getattr(volume, "labels", None) for volume in volumes]
    columns = [
        planes(volume, window, size, own) for volume, own in zip(volumes, labels, strict=True)
    ]
    heights = [max(plane.height for plane in row) + GAP for row in zip(*columns, strict=True)]
    width, top = len(columns) * (size + GAP) + GAP, LINE if captions else GAP
    key = legend(names, width) if names and any(own is not None for own in labels) else None
    sheet = Image.new("RGB", (width, top + sum(heights) + (key.height if key else 0)), BACKGROUND)
    for index, column in enumerate(columns):
        left = GAP + index * (size + GAP)
        if captions:
            ImageDraw.Draw(sheet).text((left, 0), fitted(captions[index], size), "white", FONT)
        for row, plane in enumerate(column):
            sheet.paste(plane, (left + (size - plane.width) // 2, top + sum(heights[:row])))
    if key:
        sheet.paste(key, (0, top + sum(heights)))
    return sheet


def save_picture(picture: Image.Image, ledger: Ledger, name: str) -> Path:
    """Save a picture and return its path, which is numbered if a user's file has the name."""
    path = ledger.spare_name(ledger.folder / name, replace_own=True)
    with ledger.writing(path) as partial:
        picture.save(partial)
    return path
