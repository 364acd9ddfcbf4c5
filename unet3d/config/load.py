"""Compose the config from YAML, overrides and what a fine-tuned run inherits."""

import re
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from unet3d.config.conflicts import conflicts
from unet3d.config.experiments import find_experiment, stage_experiment
from unet3d.config.files import CONFIG_DIR, GROUPS
from unet3d.config.inheritance import inherit
from unet3d.config.keys import (
    as_tree,
    defaults,
    flatten,
    from_keys,
    is_path_key,
    plugin_section,
    unknown_key,
)
from unet3d.config.schema import (
    AIR_MARGIN_SCALE,
    FORMAT_VERSION,
    LINEAR_SCALE,
    STRETCHED_SCALE,
    Config,
    DataConfig,
)
from unet3d.config.types import Plugin
from unet3d.config.user_keys import user_keys_of
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.formats import check_version
from unet3d.runtime.plugins import locate
from unet3d.structs import AIR_MARGIN, Modality


def _split_overrides(overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take paths out of Hydra's hands: its grammar rejects spaces, brackets and accents."""
    known = defaults()
    for_hydra, paths, keys = [], {}, set()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals:
            raise InputError(
                f"{override!r} is not key=value. Write lists without spaces, as in "
                "data.shape=[26,256,256], and quote a path that has spaces."
            )
        is_known = key in (*known, *GROUPS) or any(name.startswith(f"{key}.") for name in known)
        if not (is_known or plugin_section(key)):
            raise unknown_key(key)
        keys.add(key)
        if is_path_key(key) and value != "null":
            quoted = re.fullmatch(r"""(['"])(.*)\1""", value)
            paths[key] = quoted[2] if quoted else value
        else:
            for_hydra.append(f"{'' if is_known else '++'}{key}={value}")
    if "train.steps" in keys:
        if "train.epochs" in keys and "train.epochs=null" not in for_hydra:
            raise InputError("train.steps and train.epochs are both given. Keep one.")
        for_hydra.append("train.epochs=null")  # The command line beats an experiment's epochs.
    return for_hydra, paths


def _with_search_path(overrides: list[str], config_dir: Path | None, scratch: Path) -> list[str]:
    if config_dir is not None and not config_dir.is_dir():
        raise InputError(f"--config-dir: {config_dir} is not a folder.")
    if chosen := [each for each in overrides if each.startswith("experiment=")]:
        name = stage_experiment(chosen[-1].partition("=")[2], config_dir, scratch, defaults())
        overrides = [*(each for each in overrides if each not in chosen), f"experiment={name}"]
    folders = (str(each.resolve()).replace("'", r"\'") for each in (scratch, config_dir) if each)
    locations = ",".join(f"'file://{folder}'" for folder in folders)
    return [*overrides, f"hydra.searchpath=[{locations}]"]


def _compose(overrides: list[str], config_dir: Path | None) -> DictConfig:
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            initialize_config_dir(str(CONFIG_DIR), version_base="1.3"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*Defaults list is missing")
            return compose("config", _with_search_path(overrides, config_dir, Path(scratch)))
    except InputError:
        raise
    except MissingConfigException as error:
        options = f" Use {', '.join(error.options)}, or add" if error.options else " Add"
        raise InputError(
            f"There is no config {error.missing_cfg_file}.{options} your own with --config-dir."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if several := re.match("Ambiguous value for argument '(.*)'", str(error)):
            raise InputError(
                f"{several[1]} gives several values. Put a list in brackets, as in [1,2]. To train "
                "once with each, use `unet3d train --multirun`."
            ) from None
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise InputError(
            f"Cannot compose the config from {' '.join(overrides)}:\n{error}{cause}"
        ) from None


def _code_folders(overrides: Sequence[str], config_dir: Path | None) -> list[Path]:
    """Where the file of a user's own class is looked for."""
    names = [each.partition("=")[2] for each in overrides if each.startswith("experiment=")]
    experiment = find_experiment(names[-1], config_dir) if names else None
    return [folder for folder in (experiment and experiment.parent, config_dir, Path()) if folder]


def check_conflicts(config: Config) -> None:
    if problems := list(conflicts(config)):
        message = f"The config cannot be used:\n{bullet_list(problems)}"
        if config.train.init_from:
            message += (
                "\nA key that you did not set may come from train.init_from. Set it yourself."
            )
        raise InputError(message)


def with_modality(data: DataConfig, name: str) -> DataConfig:
    """A window or a scale that was left at what suits CT becomes the modality's own."""
    modality, data = Modality(name), replace(data, modality=cast(Any, str(name)))
    if data.window == list(Modality.CT.window):
        data = replace(data, window=list(modality.window))
    scale = data.intensity
    is_for_ct = scale.class_name in (STRETCHED_SCALE, AIR_MARGIN_SCALE)
    if not modality.is_absolute and is_for_ct and scale.options in ({}, {"air_margin": AIR_MARGIN}):
        data = replace(data, intensity=Plugin(LINEAR_SCALE, {}))
    return data


def load_config(
    overrides: Sequence[str] = (), config_dir: Path | None = None, sweep_job: str = ""
) -> Config:
    """`sweep_job` is the folder within `run.dir` that a job of a sweep will run in."""
    for_hydra, paths = _split_overrides(overrides)
    composed = _compose(for_hydra, config_dir)
    try:
        tree: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} has no value. Set it.") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}.") from None
    keys = flatten(tree) | paths
    if keys.keys() >= defaults().keys():  # Otherwise a section is malformed, as from_keys will say.
        run = Path(str(keys["run.dir"]), sweep_job).expanduser() if keys["run.dir"] else None
        keys = inherit(keys, user_keys_of(overrides, config_dir), run)
    config = from_keys(keys)
    check_version("The config", config.format_version, FORMAT_VERSION)
    config.data = with_modality(config.data, config.data.modality)
    check_conflicts(config)
    for section in config.plugins:
        section.class_name = locate(str(section.class_name), _code_folders(for_hydra, config_dir))
    return config


def with_absolute_paths(config: Config) -> Config:
    """As a run stores it, so that its data is found from any directory."""
    root, cache_dir = (
        path and str(Path(path).expanduser().absolute())
        for path in (config.data.root, config.data.cache_dir)
    )
    return replace(config, data=replace(config.data, root=root, cache_dir=cache_dir))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(as_tree(config), sort_keys=False, allow_unicode=True)
