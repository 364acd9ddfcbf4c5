"""A procedural CT of the male pelvis, in HU, with its label mask. No patient is in it."""

import json
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np
from scipy import ndimage

from unet3d.data.formats.nifti import read_descrip, read_nifti, write_nifti
from unet3d.data.geometry.grid import centred_affine
from unet3d.data.intensity import AIR_HU
from unet3d.runtime.atomic import write_text
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Shape, Volume

# Raise it when the drawing changes, so that cached phantoms are drawn again.
VERSION = 1
_MARK = "SYNTHETIC unet3d phantom"
DEFAULT_SHAPE = (24, 96, 144)
FIELD_OF_VIEW_MM = (96.0, 256.0, 384.0)


class Tissue(IntEnum):
    BACKGROUND = 0
    FAT = 1
    MUSCLE = 2
    BONE = 3
    MARROW = 4
    BLADDER = 5
    PROSTATE = 6
    RECTUM = 7
    GAS = 8


# Mean HU, and its standard deviation from case to case.
_HOUNSFIELD = {
    Tissue.BACKGROUND: (AIR_HU, 0),
    Tissue.FAT: (-100, 6),
    Tissue.MUSCLE: (50, 4),
    Tissue.BONE: (850, 70),
    Tissue.MARROW: (220, 30),
    Tissue.BLADDER: (8, 4),
    Tissue.PROSTATE: (38, 3),
    Tissue.RECTUM: (28, 4),
    Tissue.GAS: (-950, 15),
}


class _Body:
    """Draws shapes in mm (x right, y forward, z up) on a body of random build and pose."""

    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        self.rng = rng
        self.labels = np.zeros(shape, np.uint8)
        axes = [
            (((np.arange(size) + 0.5) / size - 0.5) * extent).astype(np.float32)
            for size, extent in zip(shape, FIELD_OF_VIEW_MM, strict=True)
        ]
        z, row, column = np.meshgrid(*axes, indexing="ij", sparse=True)
        roll, phase = rng.normal(0, 0.03), rng.uniform(0, 2 * np.pi, 2)
        x, y = column + roll * row + rng.normal(0, 3), row - roll * column + rng.normal(0, 3)
        self.x = (x + 2.5 * np.sin(y / 35 + phase[0])) / rng.uniform(0.9, 1.04)
        self.y = (y + 2.5 * np.sin(x / 45 + phase[1])) / rng.uniform(0.9, 1.04)
        self.z = z + rng.uniform(-8, 8)

    def blob(
        self, centre: tuple[float, float, float], radii: tuple[float, float, float], vary: float
    ) -> np.ndarray:
        """Squared distance from an ellipsoid's centre: below 1 inside it."""
        middle = np.array(centre) + self.rng.normal(0, 12 * vary, 3)
        size = np.array(radii) * self.rng.uniform(1 - vary, 1 + vary)
        axes = zip((self.x, self.y, self.z), middle, size, strict=True)
        x, y, z = ((((axis - at) / radius) ** 2).astype(np.float32) for axis, at, radius in axes)
        return x + y + z

    def paint(self, tissue: Tissue, inside: np.ndarray) -> None:
        self.labels[inside & (self.labels != Tissue.BACKGROUND)] = tissue


def _draw_soft_tissue(body: _Body) -> None:
    half_width, half_height = body.rng.uniform((152, 96), (174, 114))
    outline = np.abs(body.x / half_width) ** 2.6 + np.abs(body.y / half_height) ** 2.6
    body.labels[np.broadcast_to(outline < 1, body.labels.shape)] = Tissue.FAT
    for side in (-1, 1):
        for centre, radii in [
            ((side * 68, -48, 0), (60, 34, 150)),  # gluteal muscles
            ((side * 96, 8, 0), (44, 54, 200)),  # around the hip
            ((side * 24, 68, 10), (26, 12, 150)),  # abdominal wall
        ]:
            body.paint(Tissue.MUSCLE, (body.blob(centre, radii, 0.08) < 1) & (outline < 0.88))


def _draw_bones(body: _Body) -> None:
    bones = [body.blob((0, -66, 42), (24, 13, 38), 0.1)]  # sacrum
    for side in (-1, 1):
        bones += [
            body.blob((side * 88, 10, 12), (25, 25, 27), 0.06),  # femoral head
            body.blob((side * 112, -4, -30), (20, 20, 52), 0.06),  # femoral neck and shaft
            body.blob((side * 62, -30, -14), (15, 20, 48), 0.08),  # ischium
            body.blob((side * 22, 50, -12), (24, 11, 24), 0.08),  # pubis
            body.blob((side * 72, 0, 52), (17, 46, 24), 0.08),  # ilium
        ]
    distance = np.minimum.reduce(bones)
    body.paint(Tissue.BONE, distance < 1)
    body.paint(Tissue.MARROW, distance < 0.45)


def _draw_organs(body: _Body) -> None:
    body.paint(Tissue.BLADDER, body.blob((0, 24, 26), (35, 27, 28), 0.25) < 1)
    body.paint(Tissue.PROSTATE, body.blob((0, 8, -14), (22, 18, 20), 0.2) < 1)
    rectum = body.blob((0, -32, 0), (19, 18, 160), 0.15)
    body.paint(Tissue.RECTUM, rectum < 1)
    pocket = body.blob((0, -30, body.rng.uniform(-25, 25)), (14, 13, 30), 0.2)
    body.paint(Tissue.GAS, (pocket < 1) & (rectum < 0.7))


def draw_phantom(seed: int, index: int, shape: Shape = DEFAULT_SHAPE) -> tuple[Volume, Volume]:
    """Return the image and its labels. The anatomy depends on seed and index, not on `shape`."""
    rng = numpy_generator(seed, "phantom", index)
    body = _Body(shape, rng)
    _draw_soft_tissue(body)
    _draw_bones(body)
    _draw_organs(body)

    values = np.array([rng.normal(*_HOUNSFIELD[tissue]) for tissue in Tissue], np.float32)
    noise_hu = rng.uniform(8, 16)
    # A reconstruction kernel blurs edges and correlates the noise within a slice.
    blur = (0, 0.5, 0.5)
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), blur)
    image = ndimage.gaussian_filter(values[body.labels], blur) + noise * (noise_hu / noise.std())
    image = np.rint(np.maximum(image, -1024)).astype(np.int16)

    depth, height, width = np.divide(FIELD_OF_VIEW_MM, shape)
    affine = centred_affine(shape, (depth, height, width))
    return Volume(image[None], affine), Volume(body.labels[None], affine)


def phantom_paths(folder: Path, index: int) -> tuple[Path, Path]:
    name = f"phantom_{index:04d}.nii.gz"
    return folder / "imagesTr" / name, folder / "labelsTr" / name


def write_ages(folder: Path, count: int, seed: int) -> Path:
    """A manifest with a made-up age for each phantom, which grows with the body's girth."""
    rows = ["image,mask,age"]
    for index in range(count):
        girth = (draw_phantom(seed, index, (2, 32, 48))[1].voxels > 0).mean()
        image, mask = phantom_paths(Path(), index)
        rows.append(f"{image},{mask},{np.interp(girth, (0.42, 0.7), (20, 90)):.0f}")
    write_text(folder / "cases.csv", "\n".join(rows) + "\n")
    return folder / "cases.csv"


def phantom_ledger(folder: Path) -> Ledger:
    return Ledger(folder, "phantom", lambda path: read_descrip(path).startswith(_MARK))


def is_phantom(path: Path, seed: int, shape: Shape) -> bool:
    is_marked = read_descrip(path).startswith(f"{_MARK} seed={seed} ")
    return is_marked and read_nifti(path).shape == shape


def write_phantoms(folder: Path, indices: list[int], seed: int, shape: Shape) -> Iterator[Path]:
    """Write a Decathlon layout, yielding each image's path once its case is whole."""
    if not (folder / "dataset.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        names = {tissue.name.lower(): tissue.value for tissue in Tissue}
        write_text(folder / "dataset.json", json.dumps({"labels": names}, indent=1) + "\n")
    for index in indices:
        image_path, labels_path = phantom_paths(folder, index)
        image, labels = draw_phantom(seed, index, shape)
        for path, volume in ((labels_path, labels), (image_path, image)):
            with phantom_ledger(folder).writing(path) as partial:
                write_nifti(partial, volume, f"{_MARK} seed={seed} index={index}")
        yield image_path
