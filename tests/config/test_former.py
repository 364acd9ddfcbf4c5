"""A run goes on with the values that it began with, and a new one is told of its augmentation."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from unet3d.config.data import intensity_scale
from unet3d.config.files import choices
from unet3d.config.keys import as_keys
from unet3d.config.load import load_config
from unet3d.config.stored import WHOLE_CONFIG, read_stored, require_same_settings
from unet3d.runtime.errors import InputError

RECIPES = yaml.safe_load(Path(__file__).with_name("recipes-baf2047.yaml").read_text())


def begun(run, name, **changes):
    keys = RECIPES["demo"] | RECIPES[name] | changes
    (run / "checkpoints" / "step-00000001").mkdir(parents=True)
    for file in ("config.yaml", WHOLE_CONFIG):
        (run / file).write_text(yaml.safe_dump(keys))
    return keys


@pytest.mark.parametrize("name", RECIPES)
def test_a_packaged_experiment_resumes_with_the_values_that_it_began_with(name, tmp_path):
    stored = begun(tmp_path, name) | {"run.dir": str(tmp_path)}
    del stored["train.quality_samples"]  # A run that did not watch for copies begins to.
    config = load_config([f"experiment={name}", f"run.dir={tmp_path}"])
    assert {key: value for key, value in as_keys(config).items() if key in stored} == stored
    require_same_settings(tmp_path / "config.yaml", config)


@pytest.mark.parametrize(
    "words", ["experiment=full", "diffusion=v", "data.augment.flip_probability=0"]
)
def test_another_experiment_or_a_key_that_is_set_is_still_refused(words, tmp_path):
    begun(tmp_path, "prostate")
    config = load_config(["experiment=prostate", words, f"run.dir={tmp_path}"])
    with pytest.raises(InputError, match="Cannot resume"):
        require_same_settings(tmp_path / "config.yaml", config)


def test_a_cascade_that_is_still_in_its_base_keeps_its_values(tmp_path):
    begun(tmp_path / "stage-0", "smoke")
    config = load_config(["experiment=smoke", "cascade.factors=[[1,2,2]]", f"run.dir={tmp_path}"])
    assert (config.data.augment.tell_model, config.diffusion.shift) == (False, 1)


def test_a_key_that_a_stored_config_lacks_means_what_it_did(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 1")
    keys = read_stored(tmp_path / "config.yaml")
    assert (keys["data.augment.tell_model"], keys["diffusion.shift"]) == (False, 1)


@pytest.mark.parametrize("name", sorted({*choices("experiment")} - {"lesions"}))
def test_no_packaged_generator_is_augmented_without_being_told(name):
    augment = load_config([f"experiment={name}"]).data.augment
    assert augment.tell_model or not (augment.flip_probability or augment.zoom_probability)


def test_flips_that_are_turned_on_are_told_and_untold_ones_are_refused():
    words = ["experiment=prostate", "data.augment.flip_probability=0.5"]
    assert load_config(words).data.augment.tell_model
    with pytest.raises(InputError, match=r"or data\.augment\.flip_probability=0\."):
        load_config([*words, "data.augment.tell_model=false"])


@pytest.mark.parametrize("name", ["quick", "full", "cascade", "prostate", "prostate-fast"])
def test_a_small_error_does_not_lift_air_in_a_new_run_on_ct(name):
    scale = intensity_scale(load_config([f"experiment={name}"]).data)
    assert scale.denormalise(np.array([-0.95])) == -1000
    on_mr = load_config([f"experiment={name}", "data.modality=mr"])
    assert on_mr.data.intensity.class_name == "unet3d.IntensityScale"
