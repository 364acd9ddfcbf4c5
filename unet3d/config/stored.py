"""Read back the config that a run stored."""

from pathlib import Path
from typing import Any

import yaml

from unet3d.config.keys import defaults, flatten, from_keys
from unet3d.config.schema import FORMAT_VERSION, Config
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version


def read_stored(path: Path) -> dict[str, Any]:
    """A run's config by dotted key. Keys newer than the run get their defaults."""
    try:
        stored = flatten(yaml.safe_load(path.read_bytes()))
        version = stored["format_version"]
    except (OSError, yaml.YAMLError, AttributeError, KeyError):
        raise InputError(
            f"{path} is not the config of a unet3d run. Restore it, or choose another run.dir."
        ) from None
    check_version(path, version, FORMAT_VERSION)
    return {**defaults(), **stored}


def stored_config(path: Path) -> Config:
    return from_keys(read_stored(path), stored=True)
