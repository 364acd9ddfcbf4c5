from tests.conditioning.conftest import labelled  # noqa: F401 - a fixture
