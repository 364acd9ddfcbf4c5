"""Store small runs of this release: python -m tests.released.make NAME

Each release that changes a format adds a folder. No folder is ever changed.
"""

import os
import shutil
import sys
from pathlib import Path

from unet3d.cli.main import main

COMMON = (
    "experiment=smoke",
    "hardware=cpu",
    "data.root=scans",
    "data.shape=[4,8,8]",
    "data.validation_fraction=0",
    "model.block_out_channels=[2,2]",
    "model.norm_num_groups=1",
    "train.preview_every=0",
)
RUNS = {
    "autoencoder": (
        "train.part=autoencoder",
        "autoencoder.factors=[1,2,2]",
        "autoencoder.widths=[2]",
    ),
    "latent": (
        "space=latent",
        "space.autoencoder=autoencoder",
        "diffusion=flow",
        "condition=joint",
    ),
    "patches": (
        *("space=wavelet", "data.patch=[4,4,4]", "diffusion=v", "condition=mask"),
        *("data.labels=[bone]", "model.input_skip=true", "train.optimizer=muon"),
    ),
}
SAMPLES = {"latent": ("--count=1",), "patches": ("--masks=scans/labelsTr/phantom_0000.nii.gz",)}


def store(folder):
    from tests.support.forked import command

    folder.mkdir()
    os.chdir(folder)
    main(["phantom", "--out=scans", "--count=2", "--shape", "6", "12", "16"])
    for name, overrides in RUNS.items():
        command("train", *COMMON, *overrides, "train.steps=2", f"run.dir={name}").require(0)
        if name in SAMPLES:
            command("sample", name, *SAMPLES[name], f"--out={name}/generated").require(0)
        for part in ("tensorboard", ".watchdog"):
            shutil.rmtree(Path(name, part), ignore_errors=True)
        for path in (Path(name, ".lock"), *Path(name).glob("generated/*.png")):
            path.unlink()


if __name__ == "__main__":
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    store(Path(__file__).resolve().parent / sys.argv[1])
