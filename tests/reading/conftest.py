import pytest

from tests.support.forked import command
from tests.support.studies import write_sides


@pytest.fixture(scope="session")
def study(once):
    """A study of 10 volumes, beside the folders that it was made from. Do not change it."""

    def make(folder):
        sides = write_sides(folder)
        command("reading", *sides, "--seed", 0, "--out", folder / "study").require(0)

    return once("study", make) / "study"
