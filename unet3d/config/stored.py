"""Read back the config that a run stored."""

from collections.abc import Mapping, Sequence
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


def whole_cascade(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the keys that describe a cascade, from those of its base model and of each stage."""
    base, *stages = parts
    if not stages:
        return dict(base)
    last, grid = stages[-1], ("data.shape", "data.spacing", "data.pooling", "run.dir")
    return {
        **base,
        **{key: value for key, value in last.items() if key in grid or key.startswith("cascade.")},
        "cascade.factors": [stage["cascade.factors"][0] for stage in stages],
        "cascade.steps": [stage.get("train.steps") for stage in stages],
        "cascade.coarse": None,
        "train.init_from": last.get("train.init_from") or base.get("train.init_from"),
    }


def read_whole(run: Path) -> dict[str, Any]:
    """A run's config as the user gave it, which for a cascade is spread over its parts."""
    earlier = sorted(run.glob("stage-[0-9]/config.yaml"))
    if not (run / "stage-0").is_dir():  # The base is another run's.
        earlier = []
    return whole_cascade([read_stored(path) for path in (*earlier, run / "config.yaml")])


def stored_config(path: Path) -> Config:
    return from_keys(read_stored(path), stored=True)
