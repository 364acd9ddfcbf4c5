import nibabel as nib
import numpy as np
import pytest

from tests.support.forked import command

SHAPE = (10, 24, 32)
BRIEF = (
    *("experiment=atlas-quick", "hardware=cpu", "hardware.preflight=false", "data=folder"),
    *(f"data.shape={list(SHAPE)}", "data.patch=[8,8,8]", "model.widths=[4,8]", "train.steps=4"),
    *("train.checkpoint_every=2", "train.validate_every=0", "train.preview_every=0"),
    *("train.warmup_steps=1", "diffusion.sampling_steps=2", "condition=joint"),
    *("data.labels=[3,5]", "atlas.numbers=[age]", "train.quality_samples=4"),
)


@pytest.fixture(scope="session")
def cohort(once):
    """A manifest of 14 phantoms, whose age grows with their volume. Two lack a mask."""

    def make(folder):
        command("phantom", "--out", folder, "--count=14", "--shape", *SHAPE).require(0)
        rows = ["image,mask,age,record no,split"]
        for at, path in enumerate(sorted(folder.glob("imagesTr/*"))):
            age = 100 * (np.asarray(nib.load(path).dataobj) > -500).mean() + 20
            mask, side = f"labelsTr/{path.name}" * (at > 1), "train" if at < 12 else "val"
            rows.append(f"imagesTr/{path.name},{mask},{age:.1f},{7 * at + 11},{side}")
        (folder / "cases.csv").write_text("\n".join(rows))

    return once("atlas cohort", make) / "cases.csv"


@pytest.fixture(scope="session")
def train_atlas(cohort):
    def train(run, *overrides, **options):
        words = (*BRIEF, f"data.root={cohort}", f"run.dir={run}", *overrides)
        return command("train", *words, **options)

    return train


@pytest.fixture(scope="session")
def run(once, train_atlas):
    return once("atlas run", lambda folder: train_atlas(folder / "run").require(0)) / "run"
