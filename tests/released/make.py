"""Store small runs of this release: python -m tests.released.make NAME

Each release that changes a format adds a folder. No folder is ever changed. NAME.json holds the
losses of the steps that the release itself takes next.
"""

import json
import os
import shutil
import sys
import tempfile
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
    # The rest are newer than the first release.
    "guided": (
        *("diffusion=v", "diffusion.sampler=dpm++", "diffusion.step_placement=karras"),
        *("diffusion.autoguidance=2", "data.intensity._target_=unet3d.StretchedScale"),
        *("data.window=[-1000,1400]", "data.spacing=[17,21.5,24.3]", "train.lr=0.02"),
    ),
    # It did not inherit its source's window, scale or target.
    "tuned": ("train.init_from=guided", "condition=inpaint"),
}
SAMPLES = {
    "latent": ("--count=1",),
    "patches": ("--masks=scans/labelsTr/phantom_0000.nii.gz",),
    "guided": ("--count=1",),
}
STEPS, NEXT_STEPS = 2, 3
# A cache entry is found by its scan's path and time, so both are fixed.
WORKPLACE, MODIFIED_NS = Path("/tmp/release"), 10**18


def store():
    from tests.support.forked import command

    os.chdir(WORKPLACE)
    main(["phantom", "--out=scans", "--count=2", "--shape", "6", "12", "16"])
    for scan in Path("scans").rglob("*.nii.gz"):
        os.utime(scan, ns=(MODIFIED_NS, MODIFIED_NS))
    for name, overrides in RUNS.items():
        cache = ["data.cache_dir=cache"] if name == "guided" else []
        job = (*COMMON, *overrides, *cache, f"train.steps={STEPS}", f"run.dir={name}")
        command("train", *job).require(0)
        if name in SAMPLES:
            command("sample", name, *SAMPLES[name], f"--out={name}/generated").require(0)
        for part in ("tensorboard", ".watchdog"):
            shutil.rmtree(Path(name, part), ignore_errors=True)
        for path in (Path(name, ".lock"), *Path(name).glob("generated/*.png")):
            path.unlink()
    command("export", "guided", "--no-evaluation", "--out=export").require(0)


def resume(name):
    """In the current folder. Return the losses of the steps after the stored ones."""
    from tests.support.forked import command
    from tests.support.runs import metrics

    job = (*COMMON, *RUNS[name], f"train.steps={STEPS + NEXT_STEPS}", f"run.dir={name}")
    command("train", *job).require(0, f"Resuming from step {STEPS}")
    return [line["loss"] for line in metrics(Path(name))[STEPS:]]


def next_losses(release):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(release, Path(scratch, "release")))
        return {name: resume(name) for name in RUNS if Path(name).is_dir()}


if __name__ == "__main__":
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    folder = Path(__file__).resolve().parent / sys.argv[1]
    if not folder.exists():
        WORKPLACE.mkdir()
        store()
        shutil.move(WORKPLACE, folder)
    with folder.with_name(f"{folder.name}.json").open("x") as file:
        print(json.dumps(next_losses(folder), indent=1), file=file)
