"""How many disguised copies the screen finds: python -m benchmarks.screen SCANS [--known 100]

SCANS is a folder of NIfTI scans on one grid. The first ones are the known patients, and the rest
stand for a perfect model's samples.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from unet3d import AtlasPipeline, VolumePipeline
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.geometry.grid import spacing_of, to_ras
from unet3d.evaluation.privacy.memorisation import MemorisationCheck, Screening
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.structs import Geometry

KNOTS = (3, 4, 4)  # Of the warp, along the depth, the height and the width.


def disguised(volume, spacing, rng, degrees, warp, noise=30):
    """Turn it about any axis, warp it by `warp` voxels RMS, noise it, and maybe flip it."""
    axis = rng.normal(size=3)
    turn = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    middle, sides = (np.array(volume.shape)[:, None] - 1) / 2, np.array(spacing)[:, None]
    points = turn @ ((np.indices(volume.shape).reshape(3, -1) - middle) * sides) / sides + middle
    zoom = np.divide(volume.shape, KNOTS)
    field = np.stack([ndimage.zoom(rng.normal(size=KNOTS), zoom) for _ in range(3)])
    field *= warp / np.sqrt(np.square(field).sum(axis=0).mean())
    moved = ndimage.map_coordinates(
        volume, points.reshape(field.shape) + field, order=1, mode="nearest"
    )
    noisy = moved + rng.normal(0, noise, volume.shape)
    return noisy[..., ::-1] if rng.random() < 0.5 else noisy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--known", type=int, default=100)
    parser.add_argument("--degrees", type=float, default=15)
    parser.add_argument("--warp", type=float, default=4, help="in voxels RMS")
    parser.add_argument("--atlas", action="store_true", help="use an atlas's lower threshold")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    volumes = {path.name: to_ras(read_nifti(path)) for path in sorted(options.scans.glob("*.nii*"))}
    scans = [Scan.held(name, each.voxels[0].astype(np.float32)) for name, each in volumes.items()]
    first = next(iter(volumes.values()))
    geometry = Geometry(first.shape, spacing_of(first.affine), (-1000, 1000))
    known, unseen = scans[: options.known], scans[options.known :]
    margin = (AtlasPipeline if options.atlas else VolumePipeline).screen_margin
    screen = MemorisationCheck.of(RealScans(geometry, known), margin=margin)
    rng = np.random.default_rng(options.seed)

    began = time.process_time()
    strangers = Screening.of(screen, unseen)
    seconds = (time.process_time() - began) / len(unseen)
    print(f"Unseen patients flagged: {len(strangers.flagged)} of {len(unseen)}, ", end="")
    print(f"{len(strangers.sure)} as sure copies, in {seconds:.2f} CPU seconds each")
    strengths = {"up to": lambda: rng.random(2), "exactly": lambda: np.ones(2)}
    for words, strength in strengths.items():
        copies = []
        for scan in known:
            degrees, warp = strength() * (options.degrees, options.warp)
            voxels = disguised(scan.load(), geometry.spacing, rng, degrees, warp)
            copies.append(Scan.held(scan.name, voxels))
        found = [m for m in Screening.of(screen, copies).flagged if m.nearest == m.name]
        print(
            f"Copies found, turned and warped by {words} {options.degrees:g} degrees and "
            f"{options.warp:g} voxels: {len(found)} of {len(known)}, "
            f"{sum(match.is_sure for match in found)} as sure copies"
        )


if __name__ == "__main__":
    main()
