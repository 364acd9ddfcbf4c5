import pytest

from tests.support.forked import command, train

# The base model is at 4x4x6, and its stages at 4x8x12 and 8x16x24.
SMALL = (
    *("data.shape=[8,16,24]", "cascade.factors=[[1,2,2],[2,2,2]]", "cascade.steps=[6]"),
    *("cascade.widths=[4,8]", "cascade.blocks=1", "cascade.patch=[2,3,3]", "cascade.batch_size=2"),
    *("cascade.sampling_steps=2", "train.steps=2", "train.preview_count=1"),
    *("train.validation_cases=1", "data.validation_fraction=0.25"),
)


@pytest.fixture(scope="session")
def scans(once):
    """Eight labelled phantoms on the cascade's final grid."""

    def make(folder):
        command("phantom", "--out", folder, "--count=8", "--shape", 8, 16, 24).require(0)

    return once("phantoms for cascades", make)


@pytest.fixture(scope="session")
def joint(scans, once):
    """A finished cascade that generates labels. Copy it before changing it."""

    def make(folder):
        trained = train(folder / "run", *SMALL, f"data.root={scans}", "condition=joint")
        trained.require(0, "Part 3 of 3")

    return once("joint cascade", make) / "run"
