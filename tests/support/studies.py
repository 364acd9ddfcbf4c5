"""Blind readings of phantoms."""

import base64
import gzip
import json
import re

import numpy as np

from unet3d.data.formats.nifti import write_nifti
from unet3d.data.phantom import draw_phantom

SHAPE = (10, 32, 48)
VOXELS = re.compile(r'(?<=class="voxels">)[^<]*')


def write_sides(folder, change=lambda voxels: voxels):
    """Write five phantoms as real and five as synthetic, and return the flags that name them."""
    for index in range(10):
        side = folder / ("patients", "made")[index % 2]
        side.mkdir(exist_ok=True)
        image = draw_phantom(5, index, SHAPE)[0]
        if index % 2:
            image.voxels[:] = change(image.voxels)
        write_nifti(side / f"secret{index}.nii.gz", image, "")
    return "--real", folder / "patients", "--synthetic", folder / "made"


def cases_of(study):
    return json.loads((study / "key.json").read_text())["cases"]


def grid_of(page):
    return json.loads(re.search(r"const GRID = (.*);", page.read_text(encoding="utf-8"))[1])


def volumes_in(page):
    shape = grid_of(page)["shape"]

    def unpacked(text):
        planes = np.frombuffer(gzip.decompress(base64.b64decode(text)), np.uint8).reshape(2, -1)
        return planes.T.copy().view("<i2").reshape(shape)

    return [unpacked(text) for text in VOXELS.findall(page.read_text(encoding="utf-8"))]
