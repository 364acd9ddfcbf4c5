"""The three examples, as docs/python.md runs them."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from benchmarks.contenders import MONAI
from tests.support import runs
from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from unet3d import InputError, VolumePipeline

QUICK = (
    *("hardware=cpu", "hardware.preflight=false", "data.phantoms=12", "data.shape=[6,12,16]"),
    *("train.steps=4", "train.checkpoint_every=2", "train.batch_size=2", "train.preview_count=1"),
    *("train.preview_steps=2", "diffusion.sampling_steps=2", "train.warmup_steps=1"),
    *("model=tiny", "train.validation_cases=1"),
)
SHARDED = ("hardware.sharding=full", "train.optimizer=adamw")
CLASSES = {
    "network": "transformer.Transformer",
    "loss": "edges.WithEdges",
    "condition": "number.ByNumber",
}


def example(folder, run, *overrides, **options):
    words = (f"experiment={folder / 'experiment.yaml'}", f"run.dir={run}", *QUICK, *overrides)
    return command("train", *words, **options)


@pytest.fixture(scope="module", params=CLASSES)
def trained(request, tmp_path_factory):
    """The example's name and its run on two sharded ranks. The code that it used is gone."""
    folder = tmp_path_factory.mktemp(request.param)
    code = shutil.copytree(CHECKOUT / "examples" / request.param, folder / "my code")
    example(code, folder / "run", *SHARDED, ranks=2).require(0, "Your own classes")
    assert sorted(path.suffix for path in code.iterdir()) == [".py", ".yaml"]
    shutil.rmtree(code)
    return request.param, folder / "run"


def test_an_example_resumes_exactly_with_its_code_in_another_place(trained, tmp_path):
    name, run = trained
    cut = shutil.copytree(run, tmp_path / "cut")
    shutil.rmtree(runs.checkpoints(cut)[-1])
    example(CHECKOUT / "examples" / name, cut, *SHARDED, ranks=2).require(0, "from step 2")
    assert runs.differences(run, cut) == []


def test_an_example_samples_only_when_trusted(trained, tmp_path):
    name, run = trained
    words = (
        "sample",
        run,
        "--count=1",
        "--out",
        tmp_path,
        *["--input=age=70"] * (name == "condition"),
    )
    command(*words).require(2, CLASSES[name], "--trust-remote-code")
    command("evaluate", run, "--out", tmp_path).require(2, CLASSES[name], "--trust-remote-code")
    with pytest.raises(InputError, match=CLASSES[name]):
        VolumePipeline.from_pretrained(run)
    command(*words, "--trust-remote-code").require(0)
    command("evaluate", run, "--count=1", "--trust-remote-code", "--out", tmp_path).require(0)

    VolumePipeline.from_pretrained(run, trust_remote_code=True).save_pretrained(tmp_path / "again")
    pipeline = VolumePipeline.from_pretrained(tmp_path / "again", trust_remote_code=True)
    (sample,) = pipeline(inputs={"age": 70} if name == "condition" else None)
    written = nib.load(tmp_path / "sample_0_0000.nii.gz").get_fdata()
    np.testing.assert_array_equal(sample.voxels[0].T, written)
    index = (tmp_path / "again" / "model_index.json").read_text()
    assert CLASSES[name] in index
    assert "my code" not in index


@pytest.mark.parametrize("trained", ["loss"], indirect=True)
def test_a_losss_terms_are_logged_apart_and_add_up(trained):
    for line in runs.metrics(trained[1]):
        assert 0 < line["loss/edges"] < line["loss"]
        assert line["loss/edges"] + line["loss/volume"] == pytest.approx(line["loss"], rel=1e-5)


@pytest.mark.parametrize("trained", ["condition"], indirect=True)
def test_a_number_reaches_the_network_and_a_wrong_one_is_named(trained, tmp_path):
    pipeline = VolumePipeline.from_pretrained(trained[1], trust_remote_code=True)
    fitted, vectors = pipeline.config["condition"]["fitted"], []
    assert 20 < fitted["mean"] < 90
    pipeline.unet.register_forward_pre_hook(lambda _, inputs: vectors.append(inputs[2].tolist()))
    pipeline(inputs={"age": fitted["mean"] + 2 * fitted["deviation"]}, steps=1, guidance=2)
    np.testing.assert_allclose(vectors, [[[0, 0, 0, 2, 1], [0] * 5]], atol=1e-5)
    words = ("sample", trained[1], "--trust-remote-code", "--count=1", "--out", tmp_path)
    command(*words).require(2, "--input age=VALUE")
    command(*words, "--input=age=old").require(2, "the age is 'old'")
    command(*words, "--input=age=61,5").require(0)
    command(*words, "--input=age=61.5").require(0, "1 were already done")
    command(*words, "--input=age=62").require(2, "another values")


def test_a_manifests_numbers_are_read_checked_and_fixed_for_a_run(tmp_path):
    command("phantom", "--count=4", "--out", tmp_path, "--shape", 6, 12, 16).require(0)

    def start(*ages):
        rows = (f"imagesTr/phantom_000{at}.nii.gz;{age}" for at, age in enumerate(ages))
        (tmp_path / "cases.csv").write_text("\n".join(["Image;AGE", *rows]))
        data = (f"data.root={tmp_path / 'cases.csv'}", "data.validation_fraction=0")
        return example(CHECKOUT / "examples" / "condition", tmp_path / "run", *data)

    start("40", "", "045Y", "1,234").require(
        2, "has no age", "line 4: the age is '045Y'", "thousands"
    )
    start("40", "50,5", "6e1", "69.5").require(0)
    index = json.loads((tmp_path / "run" / "model" / "model_index.json").read_text())
    assert index["condition"]["fitted"]["mean"] == 55
    start("41", "50,5", "6e1", "69.5").require(2, "phantom_0000.nii.gz has changed")


@pytest.mark.slow
def test_the_transformer_works_with_every_hardware_setting_and_is_planned(tmp_path):
    folder = CHECKOUT / "examples" / "network"
    settings = ("train.optimizer=muon", "model.depth=1", "condition=mask")
    example(folder, tmp_path / "plain", *settings).require(0)
    example(folder, tmp_path / "saving", *settings, "hardware.gradient_checkpointing=true").require(
        0
    )
    assert runs.differences(tmp_path / "plain", tmp_path / "saving") == []
    by_adamw = {
        name.split("/")[1].split(".")[0]
        for name, value in runs.tensors(tmp_path / "plain", "*_sq").items()
        if value.ndim > 1
    }
    assert by_adamw == {"to_tokens", "positions", "embed", "to_voxels"}

    def saved(*overrides):
        words = ("plan", f"experiment={folder / 'experiment.yaml'}", "--gpu=titan-rtx", "--json")
        return json.loads(command(*words, *overrides).require(0).output)["saved_activation_bytes"]

    assert saved("hardware.gradient_checkpointing=true") < saved() / 3


def test_monais_unet_enters_the_same_way(tmp_path):
    train(tmp_path, MONAI, "train.steps=2").require(0, "MonaiUNet")
    pipeline = VolumePipeline.from_pretrained(tmp_path, trust_remote_code=True)
    assert pipeline.unet.blocks()
    assert pipeline()[0].shape == (6, 12, 16)
