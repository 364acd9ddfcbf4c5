import pytest

from tests.support.forked import command, train

PHASES = ("Arterial", "venous", "arterial ")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory, private_cache):
    """Eight phantoms in the Decathlon layout, and `cases.csv`, which gives each a class."""
    folder = tmp_path_factory.mktemp("labelled")
    command("phantom", "--out", folder, "--count=8", "--shape", 10, 24, 36).require(0)
    rows = [
        f"imagesTr/{path.name},labelsTr/{path.name},{PHASES[index % 3]}"
        for index, path in enumerate(sorted(folder.glob("imagesTr/*")))
    ]
    (folder / "cases.csv").write_text("\n".join(["image,mask,class", *rows]))
    return folder


@pytest.fixture(scope="session")
def trained(labelled, tmp_path_factory):
    """A finished smoke run for a condition and further overrides, trained on first use."""
    runs = {}

    def run(condition, *overrides):
        if (key := (condition, *overrides)) not in runs:
            folder, root = (
                tmp_path_factory.mktemp(condition),
                labelled / ("cases.csv" * (condition == "class")),
            )
            train(
                folder, f"condition={condition}", f"data.root={root}", "train.steps=3", *overrides
            ).require(0)
            runs[key] = folder
        return runs[key]

    return run
