"""Store small runs of this release: python -m tests.released.make NAME RUN...

Each release that changes a format adds a folder, with the runs that show the change. No folder is
ever changed. NAME.json holds the losses of the steps that the release itself takes next.
"""

import csv
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import limbs, studies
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
TINY = ("model=tiny", "model.block_out_channels=[2,2]", "model.norm_num_groups=1")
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
    # The rest are newer than the second release.
    "cascade": (
        *("cascade.factors=[[1,2,2]]", "cascade.widths=[2,2]", "cascade.blocks=1"),
        *("cascade.patch=[2,2,2]", "cascade.batch_size=2", "cascade.sampling_steps=2"),
        *("condition=joint", "diffusion=v", "diffusion.sampling_steps=2"),
    ),
    "lesions": (*limbs.RECIPE, "data.root=limbs", "train.preview_every=0"),
    # The rest are newer than the third release's first folder. They have eight scans of their own.
    "scored": (
        *("data.root=cohort", "data.validation_fraction=0.25", "condition=joint", "diffusion=v"),
        *("train.quality_samples=4", "train.validate_every=1"),
    ),
    "proposed": (
        "experiment=proposed.yaml",
        "data.root=cohort",
        "hardware=cpu",
        *TINY,
        "train.preview_every=0",
    ),
    # The rest are newer than the third release.
    "atlas": (
        *("experiment=atlas-quick", "hardware=cpu", "data=folder", "data.root=crowd"),
        *("data.shape=[4,8,8]", "data.validation_fraction=0", "condition=joint"),
        *("model.widths=[2,2]", "model.coarse_blocks=1", "diffusion.sampling_steps=2"),
        *("train.quality_samples=4", "train.preview_steps=2", "train.preview_every=0"),
    ),
}
SAMPLES = {
    "atlas": ("--count=1", "--checkpoint=latest", "--real=crowd"),
    "latent": ("--count=1",),
    "patches": ("--masks=scans/labelsTr/phantom_0000.nii.gz",),
    "guided": ("--count=1",),
    "cascade": ("--count=1",),
    "lesions": (
        *("--scans=limbs/imagesTr/limb0_0000.nii.gz", "--masks=limbs/labelsTr/limb0.nii.gz"),
        "--volume=0.4",
    ),
    "scored": ("--count=1", "--checkpoint=latest", "--withhold-copies", "--real=cohort"),
}
UTILITY = (
    *("utility", "limbs", "--test=unseen", "--out=utility", "data.labels=[tumour]"),
    *("--steps=1", "--voxel=4.5", "--patch=8"),
)
STEPS, NEXT_STEPS = 2, 3
# A cache entry is found by its scan's path and time, so both are fixed.
WORKPLACE, MODIFIED_NS = Path("/tmp/release"), 10**18


def job_of(name, steps):
    common = () if name in ("lesions", "proposed", "atlas") else COMMON
    length = [f"train.steps={steps}"]
    if name == "cascade":
        length = [f"train.steps={STEPS}", f"cascade.steps=[{steps}]"]
    return *common, *RUNS[name], *length, f"run.dir={name}"


def store_a_study():
    """Keep the key, and made-up answers that are all right."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(["reading", *map(str, studies.write_sides(Path())), "--seed=0", "--out=study"])
        (WORKPLACE / "study").mkdir()
        shutil.copy("study/key.json", WORKPLACE / "study")
        os.chdir(WORKPLACE)
    with Path("study/answers.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            ["case", "volume", "reader", "answer", "confidence", "note", "format_version"]
        )
        for each in studies.cases_of(Path("study")):
            table.writerow([each["case"], each["volume"], "made up", each["truth"], 4, "", 1])


def store(names):
    from tests.support.forked import command

    os.chdir(WORKPLACE)
    main(["phantom", "--out=scans", "--count=2", "--shape", "6", "12", "16"])
    for scan in Path("scans").rglob("*.nii.gz"):
        os.utime(scan, ns=(MODIFIED_NS, MODIFIED_NS))
    limbs.write_limbs(Path("limbs"), range(3))
    limbs.write_limbs(Path("unseen"), (7, 8))
    if "scored" in names:
        main(["phantom", "--out=cohort", "--count=8", "--shape", "4", "8", "8"])
    if "atlas" in names:
        main(["phantom", "--out=crowd", "--count=10", "--shape", "4", "8", "8"])
    if "proposed" in names:
        command("audit", "cohort", "--write-config=proposed.yaml", "--html=audit.html").require(0)
        Path("audit.html").unlink()
    for name in names:
        cache = ["data.cache_dir=cache"] if name == "guided" else []
        command("train", *job_of(name, STEPS), *cache).require(0)
        if name in SAMPLES:
            command("sample", name, *SAMPLES[name], f"--out={name}/generated").require(0)
    command("export", names[0], "--no-evaluation", "--out=export").require(0)
    command(*UTILITY, "--seeds=2").require(0)
    store_a_study()
    for path in (*Path().rglob("tensorboard"), *Path().rglob(".watchdog")):
        shutil.rmtree(path)
    for path in (*Path().rglob(".lock"), *Path().rglob("generated/*.png")):
        path.unlink()


def resume(name):
    """In the current folder. Return the losses of the steps after the stored ones."""
    from tests.support.forked import command
    from tests.support.runs import metrics

    command("train", *job_of(name, STEPS + NEXT_STEPS)).require(0, f"Resuming from step {STEPS}")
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
        store(sys.argv[2:])
        shutil.move(WORKPLACE, folder)
    with folder.with_name(f"{folder.name}.json").open("x") as file:
        print(json.dumps(next_losses(folder), indent=1), file=file)
