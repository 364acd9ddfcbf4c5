"""Draw the README's picture: python scripts/side_by_side.py REAL_SCANS SAMPLES"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.grid import to_ras
from unet3d.reports.montage import montage

_COUNT, _CAPTION, _WINDOW = 3, 30, (-1000, 1000)

if __name__ == "__main__":
    folders = dict(zip(("Unseen patients", "The first samples"), sys.argv[1:], strict=True))
    files = (sorted(Path(folder).glob("*.nii.gz"))[:_COUNT] for folder in folders.values())
    pictures = [montage([to_ras(read_volume(file)) for file in some], _WINDOW) for some in files]
    width, height = pictures[0].size
    sheet = Image.new("L", (2 * width + _CAPTION, height + _CAPTION), 255)
    for index, (caption, picture) in enumerate(zip(folders, pictures, strict=True)):
        left = index * (width + _CAPTION)
        sheet.paste(picture, (left, _CAPTION))
        ImageDraw.Draw(sheet).text((left, 4), caption, 0, ImageFont.load_default(20))
    sheet.save("docs/images/necks.png", optimize=True)
