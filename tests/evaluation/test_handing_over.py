"""What leaves the lab: an exported model, its card, and a shareable report."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.support.forked import command, train
from tests.support.runs import checkpoints, contents
from tests.support.scans import save, scan
from unet3d import InputError, VolumePipeline
from unet3d.origin import DERIVED, SYNTHETIC

SECRETS = ("Okafor", "ward7", ".nii", "pytest")
ANATOMY = "neck | <script>[x](https://y)\n# z"


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward7")
    for index in range(12):
        values, labels, affine = scan(index)
        side = "scans" if index < 9 else "unseen"
        save(folder / side / f"imagesTr/Okafor{index}.nii.gz", values, affine)
        save(folder / side / f"labelsTr/Okafor{index}.nii.gz", labels, affine)
    data = (f"data.root={folder / 'scans'}", f"data.cache_dir={folder / 'cache'}")
    kept = ("train.steps=4", "train.checkpoint_every=2", "train.preview_every=0")
    train(folder / "run", *data, *kept, "condition=joint", "condition.label_head=true").require(0)
    return folder


@pytest.fixture(scope="module")
def exported(ward, tmp_path_factory):
    out = tmp_path_factory.mktemp("handed") / "model"
    words = ("--checkpoint=2", "--fp16", "--license=CC-BY-4.0", "--anatomy", ANATOMY, "--count=4")
    command("export", ward / "run", "--out", out, *words).require(0, "step 2", "of 4 samples")
    return out


def secrets_in(*files):
    texts = [re.sub(rb'base64,[^"]*|"sample\.nii\.gz"', b"", file.read_bytes()) for file in files]
    return [word for word in SECRETS if any(word.encode() in text for text in texts)]


def marked(dataset, folder, mark):
    """Its scans, as samples that have lost their records."""
    folder.mkdir()
    for path in dataset.glob("imagesTr/*"):
        image = nib.load(path)
        image.header["descrip"] = f"{mark} seed=0 index=0 v2 mask=free"
        nib.save(image, folder / path.name)
    return folder


def test_an_export_holds_the_chosen_step_and_nothing_of_the_patients(ward, exported, tmp_path):
    files = [*contents(exported)]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".md"}
    assert secrets_in(*files) == []
    assert secrets_in(*(ward / "run").glob("[!.]*.*")) == [*SECRETS]
    stored, kept = (
        load_file(next(exported.glob("unet/*.safetensors"))),
        load_file(checkpoints(ward / "run")[0] / "ema.safetensors"),
    )
    assert all(torch.equal(stored[name], kept[name].half()) for name in kept)
    assert VolumePipeline.from_pretrained(exported).unet.dtype == torch.float32
    command("sample", exported, "--count=1", "--out", tmp_path).require(0)
    assert json.loads(next(tmp_path.glob("records/*.json")).read_text())["step"] == 2


def test_the_card_is_in_the_hubs_form_and_keeps_the_users_text_as_text(exported):
    card = ModelCard.load(exported / "README.md")
    assert card.data.license == "cc-by-4.0"
    for phrase in (
        "8 scans for training",
        "6 × 12 × 16",  # noqa: RUF001
        "step 2",
        "Histogram distance",
        "of 4 samples",
    ):
        assert phrase in card.text
    assert "| Anatomy | neck \\| \\<script\\>\\[x\\](https\\://y) \\# z |" in card.text
    assert "| condition.name | joint |" in card.text


def test_an_export_replaces_nothing_and_can_do_without_the_scans(ward, exported, tmp_path):
    before = contents(exported)
    command("export", ward / "run", "--out", exported).require(2, "not an empty folder")
    assert contents(exported) == before
    out, elsewhere = tmp_path / "out", ("--real", ward / "unseen")
    command("export", ward / "run", "--out", out, *elsewhere).require(2, "--no-evaluation")
    assert [*tmp_path.iterdir()] == []
    words = ("--out", out, *elsewhere, "--no-evaluation", "--checkpoint=best")
    command("export", ward / "run", *words).require(0, "not screened", "No licence")
    assert "was not screened" in (out / "README.md").read_text(encoding="utf-8")
    own, run = (VolumePipeline.from_pretrained(each)(steps=1)[0] for each in (out, ward / "run"))
    assert np.array_equal(own.voxels, run.voxels)


def test_a_bare_export_is_judged_against_named_scans(ward, exported, tmp_path):
    command("evaluate", exported, "--out", tmp_path).require(2, "--real DIR")
    scans = ("--real", ward / "scans", "--held-out", ward / "unseen")
    command("evaluate", exported, *scans, "--count=4", "--out", tmp_path).require(0, "of step 2")
    record = json.loads((tmp_path / "evaluation.json").read_text())
    assert record["counts"] == {"training": 9, "held_out": 3, "synthetic": 4}
    assert record["geometry"]["spacing"] == [
        *VolumePipeline.from_pretrained(exported).geometry.spacing
    ]
    assert set(record["denoising"]["error_hu"]) >= {"training", "validation"}


def test_a_shareable_report_has_the_figures_and_no_scan_or_name(ward, tmp_path):
    for extra in ((), ("--shareable",)):
        command("evaluate", ward / "run", "--count=4", "--out", tmp_path, *extra).require(0)
    assert secrets_in(*tmp_path.glob("evaluation.*")) == [*SECRETS]
    assert secrets_in(*tmp_path.glob("evaluation-shareable.*")) == []
    private, public = (
        json.loads((tmp_path / f"evaluation{end}.json").read_text()) for end in ("", "-shareable")
    )
    assert public["fidelity"] == private["fidelity"] != {}
    page = (tmp_path / "evaluation-shareable.html").read_text(encoding="utf-8")
    charts = ("Histograms", "Noise power", "Distance", "Denoising error")
    pictures = re.findall(r'<img alt="([^"]+)"', page)
    assert [each for each in pictures if not each.startswith(charts)] == ["Synthetic"]


def test_a_shareable_report_shows_no_copy(ward, tmp_path):
    copies = marked(ward / "scans", tmp_path / "copies", SYNTHETIC)
    scans = ("--real", ward / "scans", "--held-out", ward / "unseen", "--synthetic", copies)
    command("evaluate", *scans, "--shareable", "--out", tmp_path).require(0, "Memorising")
    assert secrets_in(*tmp_path.glob("evaluation-shareable.*")) == []
    assert 'alt="Synthetic"' not in (tmp_path / "evaluation-shareable.html").read_text("utf-8")


@pytest.mark.parametrize("mark", [SYNTHETIC, DERIVED, "another program's"])
def test_a_shareable_report_shows_only_what_says_it_is_synthetic(ward, tmp_path, mark):
    """The screen knows only the training scans, and lets these pass."""
    samples = marked(ward / "unseen", tmp_path / "samples", mark)
    words = ("--synthetic", samples, "--shareable", "--out", tmp_path)
    command("evaluate", "--real", ward / "scans", *words).require(0)
    page = (tmp_path / "evaluation-shareable.html").read_text("utf-8")
    assert ('alt="Synthetic"' in page) == (mark == SYNTHETIC)


def test_a_private_report_never_lands_in_a_model(ward, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(exported)
    before = contents(exported)
    command("evaluate", ".", "--real", ward / "scans").require(2, "would be handed over")
    assert contents(exported) == before
    run = shutil.copytree(ward / "run", tmp_path / "run")
    command("evaluate", run / "model", "--count=1", "--steps=1").require(0)
    assert [*run.rglob("evaluation.html")] == [run / "evaluation.html"]


def test_an_export_fills_the_current_folder(ward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("export", ward / "run", "--out=.", "--no-evaluation").require(0)
    assert VolumePipeline.from_pretrained(tmp_path).config["step"] == 4
    assert [*tmp_path.glob(".partial*")] == []


def test_a_model_reads_scans_that_are_stored_as_its_own_were(tmp_path):
    for index in range(3):
        values, _, affine = scan(index)
        offset = save(tmp_path / f"scans/{index}.nii.gz", values + 1024, affine)
    keys = (f"data.root={offset.parent}", "data.hu_intercept=-1024", "data.crop=body")
    train(tmp_path / "run", *keys, "train.steps=1").require(0)
    command(
        "export", tmp_path / "run", "--out", out := tmp_path / "out", "--no-evaluation"
    ).require(0)
    card = (out / "README.md").read_text("utf-8")
    assert "| data.crop | body |" in card
    assert "| data.hu_intercept | -1024" in card
    pipeline = VolumePipeline.from_pretrained(out)
    in_hu = save(tmp_path / "hu.nii.gz", values, affine)
    torch.testing.assert_close(pipeline.encode(offset), pipeline.encode(in_hu))
    words = ("--real", offset.parent, "--count=1", "--steps=1", "--out", tmp_path)
    command("evaluate", out, *words).require(0)


def test_advice_on_a_scan_that_is_not_in_hu_can_be_followed(exported, tmp_path):
    values, labels, affine = scan()
    images = (
        save(tmp_path / "a.nii", values + 1024, affine),
        save(tmp_path / "b.nii", labels, affine),
    )
    with pytest.raises(InputError, match="convert it to HU"):
        VolumePipeline.from_pretrained(exported).encode(*images)
