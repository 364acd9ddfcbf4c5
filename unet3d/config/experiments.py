"""Hand a user's experiment files to Hydra, which takes them in only one place and one form."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from unet3d.config.files import CONFIG_DIR
from unet3d.runtime.errors import InputError

_SUFFIXES = (".yaml", ".yml")


def _in(folder: Path) -> dict[str, Path]:
    return {
        each.stem: each for each in sorted(folder.glob("*")) if each.suffix.lower() in _SUFFIXES
    }


def find_experiment(name: str, config_dir: Path | None) -> Path | None:
    """By its path, or by its name among the packaged ones and in --config-dir."""
    path = Path(name).expanduser()
    is_path = path.suffix.lower() in _SUFFIXES
    if is_path and path.is_file():
        return path
    own = (config_dir / "experiment", config_dir) if config_dir else ()
    for folder in (CONFIG_DIR / "experiment", *own):
        if file := _in(folder).get(name.removesuffix(path.suffix) if is_path else name):
            return file
    if is_path and "/" in name:
        raise InputError(f"experiment: {path} does not exist. Check the path.")
    return None


def _without_empty_sections(tree: Any, keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in tree.items():
        section = f"{prefix}{name}."
        if isinstance(value, dict):
            kept[name] = _without_empty_sections(value, keys, section)
        elif value is not None or not any(key.startswith(section) for key in (*keys, "defaults.")):
            kept[name] = value
    return kept


def package_of(file: Path, default: str) -> str:
    """The section that a config file's keys belong to, as its `# @package` line says."""
    named = re.search(rb"^# *@package +([\w.]+)", file.read_bytes(), re.MULTILINE)
    return named[1].decode() if named else default


def _copy(file: Path, target: Path, keys: Collection[str]) -> None:
    """Hydra wants `@package` on the first line, and takes an empty section for a null."""
    try:
        with file.open("rb") as stream:
            tree = OmegaConf.to_container(OmegaConf.load(stream))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"experiment: cannot read {file}. Mend it:\n{error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"experiment: {file} is a list. Write sections with keys, as `train:`.")
    if not tree:
        raise InputError(f"experiment: {file} is empty. Write the keys that it should change.")
    if isinstance(train := tree.get("train"), dict) and "steps" in train:
        train.setdefault("epochs", None)  # Its steps beat the epochs of a recipe that it builds on.
    text = OmegaConf.to_yaml(_without_empty_sections(tree, keys))
    target.write_text(f"# @package {package_of(file, '_global_')}\n{text}", encoding="utf-8")


def stage_experiment(
    name: str, config_dir: Path | None, scratch: Path, keys: Collection[str]
) -> str:
    """Copy it, and those that it may build on, into `scratch`. Return the name that Hydra finds."""
    (folder := scratch / "experiment").mkdir()
    for stem, file in _in(config_dir / "experiment").items() if config_dir else ():
        with suppress(InputError):  # Hydra reports it, if it is used.
            _copy(file, folder / f"{stem}.yaml", keys)
    if (found := find_experiment(name, config_dir)) is None:
        return name
    staged = re.sub(r"\W", "_", found.stem, flags=re.ASCII) + "_file"
    _copy(found, folder / f"{staged}.yaml", keys)
    return staged
