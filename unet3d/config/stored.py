"""Read back the config that a run stored."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from unet3d.config.former_values import FORMER_DEFAULTS
from unet3d.config.keys import as_keys, comparable, defaults, flatten, from_keys, marks_of
from unet3d.config.schema import FORMAT_VERSION, Config
from unet3d.config.types import Mark
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.formats import check_version

WHOLE_CONFIG = "whole-config.yaml"


def part_folder(run: Path, number: int) -> Path:
    """Return where a model of several parts keeps an earlier one. The first is number 0."""
    return run / f"stage-{number}"


def is_part_folder(folder: Path) -> bool:
    return bool(re.fullmatch(r"stage-\d+", folder.name))


def whole_folder(config: Config, folder: Path) -> Path:
    """Return the `run.dir` that the user gave, for the run with this config in `folder`."""
    is_earlier_part = is_part_folder(folder) and max(config.data.pooling) > 1
    return folder.parent if is_earlier_part else folder


def read_stored(path: Path) -> dict[str, Any]:
    """A run's config by dotted key. Keys newer than the run get the values that it implied."""
    try:
        stored = flatten(yaml.safe_load(path.read_bytes()))
        version = stored["format_version"]
    except (OSError, yaml.YAMLError, AttributeError, KeyError):
        raise InputError(
            f"{path} is not the config of a unet3d run. Restore it, or choose another run.dir."
        ) from None
    check_version(path, version, FORMAT_VERSION)
    return {**defaults(), **FORMER_DEFAULTS, **stored}


def whole_config_file(run: Path) -> Path:
    """Return the config as the user gave it. With several parts, config.yaml is the last one's."""
    return run / WHOLE_CONFIG if (run / WHOLE_CONFIG).is_file() else run / "config.yaml"


def _has_checkpoint(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*"))


def read_resumed(run: Path) -> dict[str, Any] | None:
    """The stored config of a run that has a checkpoint to go on from."""
    if not _has_checkpoint(run):
        return None
    with suppress(InputError):  # It is reported once the folder is ours.
        return read_stored(whole_config_file(run))
    return {}


def read_first_part(run: Path) -> dict[str, Any]:
    """The stored config of a model's first part, which tells its recipe until the last begins."""
    return read_resumed(part_folder(run, 0)) or {}


def stored_config(path: Path) -> Config:
    return from_keys(read_stored(path), stored=True)


def require_same_settings(stored: Path, config: Config) -> None:
    before, now = comparable(read_stored(stored)), comparable(as_keys(config))
    differences = [
        f"{key}: {before.get(key, 'unset')} in the run, {now.get(key, 'unset')} now"
        for key in now | before
        if Mark.FIXED in marks_of(key) and before.get(key) != now.get(key)
    ]
    if differences:
        raise InputError(
            f"Cannot resume {stored.parent}: the config changes the model or the data.\n"
            f"{bullet_list(differences)}\nRepeat the run's own settings, or choose a new run.dir."
        )
