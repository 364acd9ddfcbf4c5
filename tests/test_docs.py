import re

import pytest

from tests.support.paths import CHECKOUT
from unet3d.config.load import defaults

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), CHECKOUT / "data" / "README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_and_config_keys_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    keys = re.findall(r"[` ']((?:run|data|model|diffusion|train|hardware|watchdog)\.\w+)[=`]", text)
    assert {key for key in keys if key not in defaults()} <= {"train.py", "train.slurm"}


def test_every_finding_of_the_data_layer_is_documented():
    source = "".join(path.read_text("utf-8") for path in CHECKOUT.glob("unet3d/data/**/*.py"))
    codes = set(re.findall(r'(?:UnusableError|Finding)\(\s*"([a-z3-]+)"', source))
    page = (CHECKOUT / "docs" / "data.md").read_text(encoding="utf-8")
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in page} == set()


def test_the_python_example_runs(smoke_run):
    page = (CHECKOUT / "docs" / "sampling.md").read_text(encoding="utf-8")
    example, names = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    exec(example.replace("runs/demo", str(smoke_run)), names)
    assert names["volume"].voxels.shape == (1, 6, 12, 16)
