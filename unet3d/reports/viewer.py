"""What `templates/viewer.js` needs, to show volumes in a page."""

import base64
import gzip
from typing import Any

import numpy as np
from markupsafe import Markup

from unet3d.reports.montage import display_window
from unet3d.structs import Geometry

_CT_WINDOWS = {  # Level and width.
    "Soft tissue": (40, 400),
    "Lung": (-600, 1500),
    "Bone": (400, 1800),
    "Liver": (60, 160),
    "Brain": (40, 80),
}


def packed(volume: np.ndarray) -> Markup:
    """Return whole HU or RU as base64 of gzip: all low bytes, and then all high ones.

    The high bytes hardly change from voxel to voxel, so they compress far better apart.
    """
    whole = np.rint(volume).clip(-32768, 32767).astype("<i2").reshape(-1, 1)
    compressed = gzip.compress(whole.view(np.uint8).T.tobytes(), compresslevel=4, mtime=0)
    return Markup(base64.b64encode(compressed).decode())


def grid_for_viewer(geometry: Geometry) -> dict[str, Any]:
    ranges = {"Usual": display_window(geometry), "Whole range": geometry.window}
    windows = {name: ((low + high) / 2, high - low) for name, (low, high) in ranges.items()}
    if geometry.modality.is_absolute:
        windows = {**_CT_WINDOWS, "Whole range": windows["Whole range"]}
    return {
        "shape": list(geometry.shape),
        "spacing": [round(each, 4) for each in geometry.spacing],
        "windows": [[name, *map(float, window)] for name, window in windows.items()],
    }
