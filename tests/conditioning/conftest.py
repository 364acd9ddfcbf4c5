import pytest

from tests.support.forked import command, train

PHASES = ("Arterial", "venous", "arterial ")


@pytest.fixture(scope="session")
def labelled(once):
    """Eight phantoms in the Decathlon layout, and `cases.csv`, which gives each a class."""

    def make(folder):
        command("phantom", "--out", folder, "--count=8", "--shape", 10, 24, 36).require(0)
        rows = [
            f"imagesTr/{path.name},labelsTr/{path.name},{PHASES[index % 3]}"
            for index, path in enumerate(sorted(folder.glob("imagesTr/*")))
        ]
        (folder / "cases.csv").write_text("\n".join(["image,mask,class", *rows]))

    return once("labelled phantoms", make)


@pytest.fixture(scope="session")
def trained(labelled, once):
    """A finished smoke run for a condition and further overrides, trained on first use."""

    def run(condition, *overrides):
        root = labelled / "cases.csv" if condition == "class" else labelled
        words = (f"condition={condition}", f"data.root={root}", "train.steps=3", *overrides)
        return once(" ".join(words), lambda folder: train(folder, *words).require(0))

    return run
