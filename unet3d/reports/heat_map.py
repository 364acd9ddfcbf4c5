"""A scan in three planes through a map's peak: plain, and with the map in colour."""

import numpy as np
from PIL import Image

from unet3d.reports.montage import planes
from unet3d.structs import Volume, Window

_COLOUR, _OPACITY = (255, 70, 0), 0.8
_SIZE, _GAP = 256, 4


def heat_map(scan: Volume, window: Window, heat: np.ndarray) -> Image.Image:
    """Overlay a scan with `heat`, which is (depth, height, width) and fully coloured at 1."""
    place = [int(at) for at in np.unravel_index(heat.argmax(), heat.shape)]
    greys = planes(scan, window, _SIZE, through=place)
    shares = Volume(heat[None].clip(0, 1) ** 2 * _OPACITY, scan.affine)
    height = max(grey.height for grey in greys) + _GAP
    sheet = Image.new("RGB", (3 * (_SIZE + _GAP), 2 * height))
    for column, share in enumerate(planes(shares, (0, 1), _SIZE, through=place)):
        left = column * (_SIZE + _GAP)
        sheet.paste(greys[column], (left, 0))
        sheet.paste(greys[column], (left, height))
        sheet.paste(_COLOUR, (left, height), share)
    return sheet
