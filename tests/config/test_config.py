import re

import pytest

from tests.support import composed
from tests.support.forked import command
from unet3d.config.files import CONFIG_DIR, GROUPS
from unet3d.config.keys import as_keys, defaults
from unet3d.config.load import load_config, to_yaml
from unet3d.config.stored import read_stored, stored_config
from unet3d.diffusion.conditions import CONDITIONERS
from unet3d.diffusion.samplers import SAMPLERS
from unet3d.diffusion.schedules import SCHEDULES, TARGETS
from unet3d.diffusion.spaces import SPACES
from unet3d.runtime.errors import InputError


@pytest.mark.parametrize(
    "path",
    sorted(path for group in GROUPS for path in CONFIG_DIR.glob(f"{group}/*.yaml")),
    ids=lambda path: path.stem,
)
def test_every_config_composes(path):
    needed = ["condition=image"] * (path.stem == "regression")
    config = load_config([f"{path.parent.name}={path.stem}", *needed])
    arguments = {f"condition.{name}" for name in config.condition.options}
    arguments |= {f"model.{name}" for name in config.model.options}
    arguments |= {f"data.intensity.{name}" for name in config.data.intensity.options}
    assert as_keys(config).keys() == defaults().keys() | arguments


def test_the_prostate_experiment_is_the_classic_recipe():
    config = load_config(["experiment=prostate"])
    train, diffusion = config.train, config.diffusion
    assert (train.optimizer, train.lr, train.batch_size) == ("adamw", 1e-4, 1)
    assert (train.lr_schedule, train.warmup_steps) == ("cosine", 1000)
    assert (diffusion.timesteps, diffusion.target, diffusion.schedule) == (1000, "noise", "linear")
    assert config.data.shape == [26, 256, 256]


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("space.name", SPACES),
        ("condition.name", [*CONDITIONERS, "lesion"]),
        ("diffusion.target", TARGETS),
        ("diffusion.schedule", SCHEDULES),
        ("diffusion.sampler", SAMPLERS),
    ],
)
def test_the_rules_accept_exactly_what_is_implemented(key, names):
    with pytest.raises(InputError) as refusal:
        load_config([f"{key}=other"])
    assert set(re.findall(r"'(.*?)'", str(refusal.value).partition("must be")[2])) == set(names)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.stepz=5", "train.stepz is not a config key. Did you mean train.steps"),
        ("+batch_size=5", "train.batch_size?"),
        ("train.steps=many", "train.steps has a value of the wrong type"),
        ("train.steps=1.5", "train.steps has a value of the wrong type"),
        ("train.steps=null", "train.steps has a value of the wrong type"),
        ("train.steps=true", "train.steps has a value of the wrong type"),
        ("model.dropuot=0.1", "model.dropuot is not a config key. Did you mean model.dropout"),
        ("loss._target_=null", "loss._target_ has no value"),
        ("train.steps=0", "train.steps is 0. It must be greater than 0."),
        ("train.lr=nan", "train.lr is nan"),
        ("train.lr=${nowhere}", "train.lr"),
        ("train=5", "train"),
        ("data.shape=[26,256]", "data.shape is [26, 256]"),
        ("data.shape=[0,2,2]", "data.shape holds 0. It must be greater than 0."),
        ("data.shape=256", "data.shape"),
        ("data.shape=[a,b,c]", "data.shape"),
        ("data.shape=[[1],2,3]", "data.shape"),
        ("data.shape=(26,256,256)", "data.shape"),
        ("data.shape=26,256,256", "data.shape"),
        ("data.window=[400,-400]", "data.window is [400, -400]. Use [low,high]"),
        ("hardware.precision=half", "hardware.precision is 'half'"),
        ("model.norm_num_groups=5", "model.block_out_channels: 32 is not"),
        ("data=knee", "There is no config data/knee. Use abdomen, chest"),
        ("smoke", "is not key=value"),
        ("format_version=2", "Upgrade unet3d"),
    ],
)
def test_a_mistake_is_refused_by_name(override, words):
    with pytest.raises(InputError, match=re.escape(words)):
        load_config([override])


@pytest.mark.parametrize("path", ["my scans/Müller (2024) [CT]", "a=b,c", "${HOME}", "007", "it's"])
def test_a_path_is_taken_as_typed_and_stored_as_typed(path, tmp_path):
    config = load_config([f"data.root={path}"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert config.data.root == read_stored(tmp_path / "config.yaml")["data.root"] == path


def test_a_stored_value_may_be_out_of_range_but_not_of_the_wrong_type(tmp_path):
    path, text = tmp_path / "config.yaml", to_yaml(load_config(["train.preview_count=999"]))
    path.write_text(text.replace("preview_count: 999", "preview_count: 5000"))
    assert stored_config(path).train.preview_count == 5000
    path.write_text(text.replace("preview_count: 999", "preview_count: many"))
    with pytest.raises(InputError, match="preview_count has a value of the wrong type"):
        stored_config(path)


def write_config(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


def test_a_new_anatomy_is_one_file(tmp_path):
    folder = tmp_path / "my configs (é)"
    write_config(folder, "data/knee.yaml", "shape: [64, 96, 96]\n")
    config = load_config(["data=knee"], folder)
    assert (config.data.shape, config.data.window) == ([64, 96, 96], [-1000, 1000])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- train:\n  steps: 5\n", "mine.yaml is a list"),
        ("", "mine.yaml is empty"),
        ("# @package _global_\ntrain:\n  stepz: 5\n", "train.stepz is not a config key"),
        ("# @package _global_\ntrain:\n\tsteps: 5\n", "mine.yaml"),
    ],
)
def test_a_mistake_in_a_users_file_is_named(tmp_path, text, words):
    write_config(tmp_path, "experiment/mine.yaml", text)
    with pytest.raises(InputError, match=words):
        load_config(["experiment=mine"], tmp_path)


def test_nothing_is_written_for_a_config_that_cannot_run(tmp_path):
    run = f"run.dir={tmp_path / 'run'}"
    command("train", run, "train.lr=-1").require(2, "train.lr is -1.")
    command("train", run, "experiment=prostate").require(2, "data.root is not set")
    command("train", run, env={"ACCELERATE_USE_DEEPSPEED": "true"}).require(2, "DEEPSPEED")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("diffusion=ddpm diffusion.zero_terminal_snr=true", "says nothing of the volume"),
        ("diffusion=flow diffusion.target=noise", "says nothing of the volume"),
        ("diffusion=flow diffusion.min_snr=5", "never be trained"),
        ("space=latent diffusion.target=noise", "cannot be clipped"),
        ("space=latent data.patch=[4,8,8]", "voxel and wavelet"),
        ("space=latent data.augment.zoom_probability=0.5", "cannot be zoomed"),
        ("data.patch=[4,8,64]", "at most data.shape"),
        ("data.patch=[4,8,7]", "multiples of space.factors"),
        ("autoencoder.factors=[2,8,8]", "needs 3 widths"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(overrides, words):
    with pytest.raises(InputError, match=words):
        load_config(overrides.split())


def test_a_stored_config_opens_as_it_was_whatever_its_paths_hold(tmp_path):
    config = load_config(["data.root=a ${b} \\${c} \\d", "experiment=large"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert stored_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    "text",
    [
        "# My knees\n# @package _global_\n{body}",
        "---\n# @package _global_\n{body}",
        "{body}",
        "\ufeff{body}data:\n  augment:\nmodel:\n  # dropout: 0.1\n",
    ],
)
@pytest.mark.parametrize("place", ["mine.yaml", "mine.YAML", "experiment/mine.yml"])
def test_an_experiment_works_however_it_begins_and_is_named(tmp_path, text, place):
    body = "defaults: [smoke, _self_]\ntrain:\n  lr: 3e-4\n  max_grad_norm:\n"
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).write_text(text.format(body=body), encoding="utf-8")
    config = load_config([f"experiment={'mine' if '/' in place else tmp_path / place}"], tmp_path)
    assert config == load_config(["experiment=smoke", "train.lr=3e-4", "train.max_grad_norm=null"])


def test_an_experiments_own_package_is_kept(tmp_path):
    (tmp_path / "mine.yaml").write_text("# @package train\nsteps: 7\n")
    assert load_config([f"experiment={tmp_path / 'mine.yaml'}"]).train.steps == 7


def test_the_tests_shortcut_composes_what_hydra_does():
    overrides = ["experiment=quick", "space=latent", "train.lr=1e-3", "++data.intensity.centre=3"]
    overrides += ["data.shape=[1,2,3]", "data.label_names={a:[b]}", "seed=${train.steps}"]
    assert composed.compose(overrides, None) == composed.compose_afresh(overrides, None)
