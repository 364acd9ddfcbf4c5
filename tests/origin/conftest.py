import pytest

from tests.support.forked import command, train


@pytest.fixture(scope="session")
def ward(once):
    """`scans` stand for patients. `plain`, `mask`, `joint` and `denoiser` are runs on them."""

    def make(folder):
        command("phantom", "--out", folder / "scans", "--count=9", "--shape", 6, 12, 16).require(0)
        common = (f"data.root={folder / 'scans'}", "train.steps=2", "train.preview_every=0")
        conditions = {
            "plain": "condition=none",
            "mask": "condition=mask",
            "joint": "condition=joint",
            "denoiser": "condition._target_=unet3d.NoisyScan",
        }
        for name, condition in conditions.items():
            train(folder / name, *common, "train.validate_every=0", condition).require(0)

    return once("ward of origins", make)
