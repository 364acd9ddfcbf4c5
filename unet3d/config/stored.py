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
    """Return where a cascade's run keeps an earlier part. The base model is number 0."""
    return run / f"stage-{number}"


def is_part_folder(folder: Path) -> bool:
    return bool(re.fullmatch(r"stage-\d+", folder.name))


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


def read_whole(run: Path) -> dict[str, Any]:
    """A run's config as the user gave it. For a cascade, config.yaml is the last stage's alone."""
    own = read_stored(run / "config.yaml")
    return read_stored(run / WHOLE_CONFIG) if own["cascade.factors"] else own


def _has_checkpoint(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*"))


def read_resumed(run: Path) -> dict[str, Any] | None:
    """The stored config of a run that has a checkpoint to go on from."""
    if not _has_checkpoint(run):
        return None
    with suppress(InputError):  # It is reported once the folder is ours.
        return read_whole(run)
    return {}


def read_earlier_parts(run: Path) -> dict[str, Any]:
    """What a cascade's first two parts say of its recipe, before its last part has begun."""
    keys: dict[str, Any] = {}
    for number, is_stage in enumerate((False, True)):
        if _has_checkpoint(part := part_folder(run, number)):
            with suppress(InputError):
                own = read_stored(part / "config.yaml")
                keys |= {k: v for k, v in own.items() if k.startswith("cascade.") == is_stage}
    return keys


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
