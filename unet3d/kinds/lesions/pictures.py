"""Close views of lesions, in a window narrow enough to show faint ones."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from unet3d.reports.montage import BACKGROUND, FONT, GAP, LINE, fitted, planes
from unet3d.structs import Modality, Volume, Window

_SIZE = 150
_HALF_WINDOW_HU = 200


def lesion_window(values: np.ndarray, lesion: np.ndarray, modality: Modality) -> Window:
    if modality.is_absolute:
        level = float(np.median(values[lesion]))
        return level - _HALF_WINDOW_HU, level + _HALF_WINDOW_HU
    low, high = np.percentile(values, (0.5, 99.5)).tolist()
    return low, high


def lesion_row(
    caption: str, volumes: Sequence[Volume], lesion: np.ndarray, window: Window
) -> Image.Image:
    """Show each RAS volume, and then the last with the lesion outlined. Axial, then coronal."""
    through = [int(lesion.sum(axis=others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]
    views = [planes(volume, window, _SIZE, through=through) for volume in volumes]
    views.append(planes(volumes[-1], window, _SIZE, lesion[None].astype(np.uint8), through))
    tiles = [view[plane] for plane in (0, 1) for view in views]
    width = len(tiles) * (_SIZE + GAP) + GAP
    row = Image.new("RGB", (width, LINE + _SIZE + GAP), BACKGROUND)
    ImageDraw.Draw(row).text((GAP, 0), fitted(caption, width - 2 * GAP), "white", FONT)
    for place, tile in enumerate(tiles):
        left = GAP + place * (_SIZE + GAP) + (_SIZE - tile.width) // 2
        row.paste(tile, (left, LINE + (_SIZE - tile.height) // 2))
    return row


def stacked(rows: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (rows[0].width, len(rows) * rows[0].height))
    for place, row in enumerate(rows):
        sheet.paste(row, (0, place * row.height))
    return sheet
