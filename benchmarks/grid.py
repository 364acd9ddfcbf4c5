"""How much the audit's grid changes real scans, before any model has seen them.

The judge compares unseen scans with others that were put on the model's grid: once with near
spacings left alone, and once with every scan interpolated to the common spacing.
"""

import argparse
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import write_results
from benchmarks.realism import JUDGE, split
from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config
from unet3d.data.cohort.survey import survey
from unet3d.jobs.propose.data import CPU_VOXELS, SPACING_TOLERANCE, propose_data


def as_the_model_sees(scans: Path, tolerance: float, window: list[float]) -> torch.Tensor:
    """(scan, depth, height, width), in HU."""
    data = replace(load_config().data, window=window, spacing_tolerance=tolerance)
    profiles = survey(scans, preprocessing(data), volume_cache(data)).profiles
    settings = preprocessing(propose_data(data, profiles, CPU_VOXELS))
    cases = survey(scans, settings, volume_cache(data)).cached.values()
    volumes = [settings.scale.denormalise(case.load())[0] for case in cases]
    return torch.from_numpy(np.stack(volumes)).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder with imagesTr, whose scans share one shape")
    add("--training", type=int, default=100)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--out", type=Path, default=Path("runs/benchmarks/grid.json"))
    options = parser.parse_args()
    judge, rows = runpy.run_path(str(JUDGE)), []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            split(options.scans, Path(scratch), options.training, seed)
            unseen = judge["load"](Path(scratch, "unseen"))
            for tolerance in (SPACING_TOLERANCE, 0.0):
                seen = as_the_model_sees(Path(scratch, "training"), tolerance, [*judge["WINDOW"]])
                seen = seen[: len(unseen)]
                seen[seen < judge["AIR"]] = judge["WINDOW"][0]  # As the judge loads any scan.
                depth, height, width = seen.shape[1:]
                real = unseen[:, :depth, :height, :width]
                rows.append(
                    {
                        "seed": seed,
                        "tolerance": tolerance,
                        "shape": [depth, height, width],
                        "texture": judge["accuracy"](real, seen, (8, 12, 12)),
                        "grain": judge["grain"](real, seen),
                    }
                )
                print(rows[-1], flush=True)
    write_results(options.out, {"rows": rows})


if __name__ == "__main__":
    main()
