import json
import re
import shlex
from importlib import import_module
from inspect import signature
from operator import attrgetter

import nibabel as nib
import pytest

import unet3d
from tests.support import dicom
from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from unet3d import Space
from unet3d.config.keys import defaults

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), CHECKOUT / "data" / "README.md"]
CONDITIONS = (unet3d.ByImage, unet3d.ThickSlices, unet3d.NoisyScan)  # Their arguments are keys.


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_and_config_keys_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), anchor
    sections = "|".join({key.split(".")[0] for key in defaults() if "." in key})
    keys = re.findall(
        rf"[` ']((?:{sections})\.\w+)[=`]",
        text,
    )
    assert {key for key in keys if key not in defaults()} <= {
        "train.py",
        "train.slurm",
        "model.pt",
        "data.intensity",
        "data.augment",
        *(f"condition.{name}" for each in CONDITIONS for name in signature(each).parameters),
        *(f"space.{method}" for method in vars(Space) if method != "autoencoder"),
    }


def test_every_finding_of_the_data_layer_is_documented():
    source = "".join(path.read_text("utf-8") for path in CHECKOUT.glob("unet3d/data/**/*.py"))
    codes = set(re.findall(r'(?:UnusableError|Finding|note)\(\s*"([a-z3-]+)"', source))
    page = (CHECKOUT / "docs" / "data.md").read_text(encoding="utf-8")
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in page} == set()


def test_the_python_example_runs_and_every_public_name_is_described(
    smoke_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    page = (CHECKOUT / "docs" / "python.md").read_text(encoding="utf-8")
    example, names = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    exec(example.replace("runs/demo", str(smoke_run)), names)
    assert nib.load("first.nii.gz").shape == (16, 12, 6)
    assert [name for name in unet3d.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("name", ["method.md", "architecture.md"])
def test_a_page_names_functions_that_are_in_the_files_it_links(name):
    page = (CHECKOUT / "docs" / name).read_text(encoding="utf-8")
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./(unet3d/[\w/]+)\.py\)", page)
    assert len(links) > 15
    for name, file in links:
        assert callable(attrgetter(name)(import_module(file.replace("/", "."))))


def test_the_condition_the_scale_and_the_writer_of_the_python_page_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (CHECKOUT / "docs" / "python.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:]
    for name, block in zip(("blur.py", "root.py", "arrays.py"), blocks, strict=True):
        (tmp_path / name).write_text(block)
    (tmp_path / "arrays.yaml").write_text("_target_: arrays.Arrays")
    train("run", "data.intensity._target_=root.SquareRoot", "train.steps=1").require(0)
    command("sample", "run", "--format=arrays.yaml", "--trust-remote-code", "--out=out").require(0)
    assert len(list(tmp_path.glob("out/*.npz"))) == 4
    train("sharp", "condition._target_=blur.Deblurring", "train.steps=1").require(0)
    command("evaluate", "sharp", "--count=1", "--trust-remote-code").require(0, "MAE")
    (tmp_path / "slip.py").write_text(blocks[0].replace('needs = ("source",)', "pass"))
    train("slip", "condition._target_=slip.Deblurring").require(2, "'source'", "in `needs`")
    assert not (tmp_path / "slip" / "metrics.jsonl").exists()


@pytest.mark.slow
def test_the_commands_that_inpaint_vary_and_extend_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (CHECKOUT / "docs" / "editing.md").read_text(encoding="utf-8")
    section = page.split("## Inpaint")[1].split("\n## ")[0]
    quick = {
        "phantom": ["--count=4"],
        "train": ["train.steps=1", "train.preview_every=0", "train.validate_every=0", "model=tiny"],
        "sample": ["--steps=1"],
    }
    (tmp_path / "regions").symlink_to(tmp_path / "labelled" / "labelsTr")
    for words in map(shlex.split, re.findall(r"^unet3d (.*)", section, re.MULTILINE)):
        command(*words, *quick.get(words[0], [])).require(0)
    for folder in ("filled", "varied", "longer"):
        assert len(list(tmp_path.glob(f"{folder}/*.nii.gz"))) == 4


def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dicom.export(tmp_path / "export", patients=5)
    page = (CHECKOUT / "docs" / "tutorial.md").read_text(encoding="utf-8").replace("STS_002", "P0")
    quick = {"train": ["train.steps=2", "train.preview_every=0", "train.validate_every=0"]}
    quick |= {"sample": ["--steps=1"], "audit": ["data.shape=[6,24,24]", "--no-cascade"]}
    lines = [shlex.split(line) for line in re.findall(r"^unet3d (.*)", page, re.MULTILINE)]
    said = [command(*words, *quick.get(words[0], [])).require(0).output for words in lines]
    command(*lines[4], "--steps=1").require(0, "10 volumes", "10 were already done")
    assert "8 in fold 0, 0 in fold 1" in said[4]
    first = json.loads((tmp_path / "Dataset001_Sarcoma" / "splits_final.json").read_text())[0]
    held_out = json.loads((tmp_path / "runs" / "fold0" / "split.json").read_text())["validation"]
    assert [f"{case}_0000.nii.gz" for case in first["val"]] == list(held_out)
    assert len(first["train"]) == 4 + 8
    command("evaluate", "runs/fold0", "--synthetic=viewer", "--out=viewed").require(0)
    assert "tumour" in (tmp_path / "viewed" / "evaluation.json").read_text()
    assert len(list(tmp_path.glob("viewer/P0/*.dcm"))) == 8
