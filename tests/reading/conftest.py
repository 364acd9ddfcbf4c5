import pytest

from tests.support.browser import IS_INSTALLED, start_browser
from tests.support.forked import command
from tests.support.studies import write_sides


@pytest.fixture(scope="session")
def study(once):
    """A study of 10 volumes, beside the folders that it was made from. Do not change it."""

    def make(folder):
        sides = write_sides(folder)
        command("reading", *sides, "--seed", 0, "--out", folder / "study").require(0)

    return once("study", make) / "study"


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="session")
def browser(downloads):
    if not IS_INSTALLED:
        pytest.skip("needs chromium and chromedriver")
    with start_browser(downloads) as started:
        yield started
        assert started.get_log("browser") == []
