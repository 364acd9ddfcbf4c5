import pytest

from tests.support.forked import command
from tests.support.limbs import RECIPE, write_limbs
from unet3d import VolumePipeline


@pytest.fixture(scope="session")
def lesion_run(once):
    """A lesion model of five limbs, which lie beside it in `limbs`, with samples in `samples`."""

    def make(folder):
        limbs, run = write_limbs(folder / "limbs", range(5)), folder / "run"
        own = (f"data.root={limbs}", f"run.dir={run}", "hardware.precision=bf16")
        command("train", *RECIPE, *own).require(0)
        inputs = ("--scans", limbs / "imagesTr", "--masks", limbs / "labelsTr")
        asked = ("--insert", "Tumour", "--volume", "0.3:0.6", "--contrast=-30", "--precision=bf16")
        command("sample", run, *inputs, *asked, "--out", folder / "samples").require(0, "5 volumes")

    return once("lesion run", make) / "run"


@pytest.fixture(scope="session")
def limbs(lesion_run):
    return lesion_run.parent / "limbs"


@pytest.fixture(scope="session")
def samples(lesion_run):
    return lesion_run.parent / "samples"


@pytest.fixture(scope="session")
def pipeline(lesion_run):
    return VolumePipeline.from_pretrained(lesion_run)
