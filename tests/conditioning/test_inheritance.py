"""What a fine-tuned run takes from its source, and what stays the user's."""

import json
import re
import shlex
import shutil
from itertools import product

import nibabel as nib
import pytest
import torch
from diffusers import UNet2DModel
from safetensors.torch import load_file, save_file

from tests.support import runs
from tests.support.forked import command, train
from unet3d import InputError, VolumePipeline
from unet3d.config.former_exports import schedule_of
from unet3d.config.inheritance import gives_meaning, is_architecture
from unet3d.config.keys import as_keys
from unet3d.config.load import load_config
from unet3d.config.source_model import SourceModel
from unet3d.config.stored import stored_config
from unet3d.config.sweeps import sweep_jobs
from unet3d.diffusion.schedules import make_scheduler

UNUSUAL = (
    *("data.window=[-1000,1400]", "data.intensity._target_=unet3d.StretchedScale"),
    *("data.intensity.centre=-20", "data.shape=[4,8,12]", "data.spacing=[20,30,30]"),
    *("data.crop=body", "space=voxel", "diffusion=v", "diffusion.shift=2.5"),
    *("diffusion.zero_terminal_snr=true", "diffusion.sampler=dpm++", "data.labels=[bone,fat]"),
    *("data.augment.zoom_probability=0", "data.augment.tell_model=true", "train.lr=0.002"),
)
BRIEF = ("hardware=cpu", "train.steps=1", "train.preview_every=0", "train.validate_every=0")


@pytest.fixture(scope="module")
def source(trained):
    return trained("mask", *UNUSUAL)


@pytest.fixture(scope="module")
def export(source, once):
    def make(folder):
        command("export", source, "--no-evaluation", "--out", folder / "export").require(0)

    return once("inherited export", make) / "export"


def meaning(config):
    keys = as_keys(config).items()
    found = {key: value for key, value in keys if gives_meaning(key) or is_architecture(key)}
    return found | {"data.labels": config.data.labels and sorted(config.data.labels)}


@pytest.mark.parametrize("experiment", [None, "quick", "demo", "full", "large"])
@pytest.mark.parametrize("kind", ["run", "export", "checkpoint"])
def test_all_that_the_weights_mean_comes_from_the_source(source, export, kind, experiment):
    path = {"run": source, "export": export, "checkpoint": runs.checkpoints(source)[-1]}[kind]
    named = [f"experiment={experiment}"] if experiment else []
    config = load_config([f"train.init_from={path}", *named])
    assert meaning(config) == meaning(stored_config(source / "config.yaml"))


def test_the_recipe_is_the_sources_unless_an_experiment_is_named(source):
    alone = load_config([f"train.init_from={source}"])
    assert (alone.train.lr, alone.train.optimizer, alone.train.batch_size) == (0.002, "adamw", 1)
    assert (alone.diffusion.sampler, alone.data.augment.zoom_probability) == ("dpm++", 0)
    named = load_config([f"train.init_from={source}", "experiment=demo"])
    assert named.diffusion.sampler == "ddpm"
    assert (named.train.lr, named.train.optimizer) == (0.004, "muon")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data.window=[-500,500]", {"data.window": [-500, 500], "data.intensity.centre": -20}),
        ("data.intensity.width=50", {"data.intensity.centre": -20, "data.intensity.width": 50}),
        ("data.intensity._target_=unet3d.IntensityScale", {"data.intensity.centre": None}),
        ("data={window:[-500,500]}", {"data.window": [-500, 500], "data.crop": "body"}),
        ("train={steps:3}", {"train.steps": 3, "train.lr": 0.002}),
        ("experiment=smoke", {"data.augment.tell_model": True}),
        ("data=head", {"data.window": [-100, 200], "data.crop": "body"}),
        ("data.modality=mr", {"data.intensity._target_": "unet3d.IntensityScale"}),
        ("diffusion=ddpm", {"diffusion.zero_terminal_snr": False, "diffusion.shift": None}),
        ("condition=none", {"condition.name": "none", "data.labels": None}),
        ("condition=mask", {"data.labels": ["bone", "fat"]}),
        (
            "experiment=thick-slices",
            {
                "condition._target_": "unet3d.ThickSlices",
                "condition.name": "none",
                "data.intensity._target_": "unet3d.IntensityScale",
                "data.window": [-1000, 1400],
            },
        ),
    ],
)
def test_the_users_choice_wins_and_takes_what_depends_on_it_along(source, overrides, expected):
    keys = as_keys(load_config([f"train.init_from={source}", overrides]))
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize("choice", ["data=mine", "data=[folder,base]", "experiment=sub/mine"])
def test_keys_in_the_files_of_a_config_dir_are_the_users(source, tmp_path, choice):
    files = {
        "data/base": "window: [-500, 500]",
        "data/mine": "defaults: [base, _self_]\nphantoms: 3",
        "experiment/sub/mine": "# @package _global_\ndata: {window: [-500, 500]}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    data = load_config([f"train.init_from={source}", choice], tmp_path).data
    assert (data.window, data.crop) == ([-500, 500], "body")


def test_an_export_that_lies_in_another_run_keeps_its_own_settings(export, smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    shutil.copytree(export, run / "base")
    shutil.copytree(export, tmp_path / "beside")
    for path in (run / "base", run / ".." / "beside"):
        assert load_config([f"train.init_from={path}"]).data.window == [-1000, 1400]


def test_the_audit_writes_a_config_that_fine_tunes(source, labelled, tmp_path):
    words = ("--html", tmp_path / "audit.html", "--write-config", tmp_path / "mine.yaml")
    job = (f"train.init_from={source}", "data.crop=null")
    command("audit", labelled, *job, *words, env={"PATH": ""}).require(0)
    written = load_config([f"experiment={tmp_path / 'mine.yaml'}"])
    assert written.train.init_from == str(source)
    assert meaning(written) == meaning(load_config(job))


def test_a_key_in_the_users_own_file_wins_and_is_named(source, labelled, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [quick, _self_]\ndata:\n  window: [-900, 900]\n  augment:\n"
    )
    job = (f"experiment={tmp_path / 'mine.yaml'}", f"train.init_from={source}")
    job += (f"data.root={labelled}", "diffusion.shift=null", f"run.dir={tmp_path / 'run'}")
    output = command("train", *job, *BRIEF).require(0, "data.intensity.centre=-20").output
    assert re.findall(r"- (\S+): .* then", output) == ["data.window", "diffusion.shift"]
    assert "data.window: [-1000.0, 1400.0] then, [-900.0, 900.0] now" in output


def test_the_cards_program_and_commands_run(source, export, labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(export, "MODEL")
    shutil.copy(next(labelled.glob("labelsTr/*")), "MASK.nii.gz")
    card = (export / "README.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    sizes = (nib.load(name).header.get_zooms() for name in ("sample.nii.gz", "MASK.nii.gz"))
    assert next(sizes) == next(sizes)

    sample, fine_tune = re.findall(r"^unet3d (.*)", card, re.MULTILINE)
    command(*shlex.split(sample.replace("DIR", "MASK.nii.gz"))).require(0, "1 volumes")
    words = shlex.split(fine_tune.replace("DIR", str(labelled)))
    assert "must adapt" not in command(*words, *BRIEF, "train.lr=1e-12").require(0).output
    before, after = (VolumePipeline.from_pretrained(each) for each in ("MODEL", "runs/tuned"))
    drawn = [each(mask="MASK.nii.gz")[0].voxels.astype(int) for each in (before, after)]
    assert abs(drawn[0] - drawn[1]).max() <= 1
    old, new = (stored_config(run / "config.yaml") for run in (source, tmp_path / "runs/tuned"))
    assert (new.train.optimizer, new.data.augment) == (old.train.optimizer, old.data.augment)


def test_a_run_resumes_with_its_own_settings_whatever_its_source_has(source, tmp_path):
    """As a run of an earlier release does, which did not inherit its window."""
    run = shutil.copytree(source, tmp_path / "seed=1")
    stored = (run / "config.yaml").read_text().replace("1400.0", "1000.0")
    (run / "config.yaml").write_text(stored.replace("init_from: null", f"init_from: {source}"))
    job = [f"train.init_from={source}", "experiment=smoke"]
    assert load_config([*job, f"run.dir={run}"]).data.window == [-1000, 1000]
    swept = sweep_jobs([*job, f"run.dir={tmp_path}", "seed=0,1"], None)
    assert [each.config.data.window[1] for each in swept] == [1400, 1000]


@pytest.mark.parametrize("timesteps", [10, 1000])
def test_every_schedule_is_recognised_in_an_export(timesteps):
    schedules = [*product(("linear", "cosine"), (False, True)), ("straight", False)]
    for (name, zero_snr), shift in product(schedules, (0.3, 1.0, 1.0897, 10.2)):
        stored = make_scheduler(timesteps, name, "v", zero_snr, shift).to_json_string()
        assert schedule_of(json.loads(stored)) == (name, zero_snr, pytest.approx(shift, rel=2e-3))


def test_an_export_without_a_spec_gives_the_settings_that_its_spec_holds(export, tmp_path):
    index = shutil.copytree(export, tmp_path / "copy") / "model_index.json"
    stored = json.loads(index.read_text())
    index.write_text(json.dumps(stored | {"spec": None}))
    implied = SourceModel(index.parent).keys
    assert {"diffusion.schedule", "data.window", "condition.name"} <= implied.keys()
    assert implied == {key: stored["spec"][key] for key in implied}


def test_a_damaged_export_is_refused_and_not_half_inherited(export, tmp_path):
    copy = shutil.copytree(export, tmp_path / "copy")
    (copy / "model_index.json").write_text("{")
    with pytest.raises(InputError, match="cannot read the settings"):
        load_config([f"train.init_from={copy}"])


def test_a_diffusers_model_of_another_architecture_is_refused(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    other = UNet2DModel(8, 1, 1, block_out_channels=(8, 8), norm_num_groups=2, **blocks)
    other.save_pretrained(tmp_path / "other")
    result = train(tmp_path / "run", f"train.init_from={tmp_path / 'other'}")
    result.require(2, "holds another model", "described as a UNet2DModel")


def test_a_model_of_our_name_with_few_of_our_weights_is_refused(smoke_run, tmp_path):
    folder = shutil.copytree(smoke_run / "model" / "unet", tmp_path / "other")
    (file,) = folder.glob("*.safetensors")
    weights = {name.replace("resnet", "res"): each for name, each in load_file(file).items()}
    save_file({name: torch.clone(each) for name, each in weights.items()}, file)
    train(tmp_path / "run", f"train.init_from={folder}").require(2, "holds another model")


def test_latent_runs_inherit_their_autoencoders_scale_and_their_sources_statistics(
    labelled, tmp_path
):
    small = ("train.part=autoencoder", "autoencoder.factors=[1,2,2]", "autoencoder.widths=[4]")
    train(tmp_path / "coder", *small, "data.window=[-800,1200]", *BRIEF).require(0)
    assert load_config([f"train.init_from={tmp_path / 'coder'}"]).autoencoder.widths == [4]

    latent = ("experiment=quick", "space=latent", f"space.autoencoder={tmp_path / 'coder'}")
    latent += ("model=tiny", "data.phantoms=4", *BRIEF)
    refused = command("train", *latent, "data.window=[-900,900]", f"run.dir={tmp_path / 'no'}")
    refused.require(2, "Leave data.window out")
    command("train", *latent, f"run.dir={tmp_path / 'first'}").require(0)
    first = VolumePipeline.from_pretrained(tmp_path / "first").config
    assert (first["window"], first["intensity"]["_target_"]) == (
        [-800, 1200],
        "unet3d.IntensityScale",
    )

    shutil.rmtree(tmp_path / "coder")
    shutil.copytree(tmp_path / "first" / "model", tmp_path / "export")
    job = (f"train.init_from={tmp_path / 'export'}", f"data.root={labelled}", *BRIEF)
    result = command("train", *job, f"run.dir={tmp_path / 'second'}").require(0)
    assert "must adapt" not in result.output
    assert VolumePipeline.from_pretrained(tmp_path / "second").config["space"] == first["space"]
