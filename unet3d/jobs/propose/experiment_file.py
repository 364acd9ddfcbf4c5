"""Write a proposed config as an experiment file: a packaged recipe, and what departs from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from unet3d.config.files import GROUPS, choices
from unet3d.config.keys import as_keys, marks_of, nested
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.config.types import Mark
from unet3d.config.user_keys import is_within, user_keys_of

# These are written even where the recipe has the same value, so that they are easy to change.
_ALWAYS_WRITTEN = (
    *("format_version", "data.root", "data.shape", "data.spacing", "data.spacing_tolerance"),
    *("data.window", "data.augment", "data.intensity", "train.steps", "train.batch_size"),
    *("train.validate_every", "train.quality_samples", "train.preview_every"),
)
_HEADER = (
    "Shapes and spacings (mm) are depth, height, width. With no spacing, scans are resized.",
    "configs/config.yaml explains every key. A cascade's `model` and `train` are its base's.",
)


class _Dumper(yaml.SafeDumper):
    """Writes a list on one line, and text so that OmegaConf takes it for nothing else."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if data.isidentifier() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data.replace("${", "\\${"), style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def _from_anywhere(key: str, value: Any) -> Any:
    is_path = value and Mark.PATH in marks_of(key)
    return str(Path(value).expanduser().absolute()) if is_path else value


def experiment_yaml(
    recipe: str,
    config: Config,
    overrides: Sequence[str] = (),
    config_dir: Path | None = None,
    remarks: Sequence[str] = (),
) -> str:
    """Return a file that composes to `config`. `overrides` are those that the audit was given."""
    groups, others = {"data": "folder"}, []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key not in GROUPS or value not in choices(key):
            others.append(override)
        elif key != "experiment":  # It stays a group, which the training command can override.
            groups[key] = value
    composed = load_config([f"experiment={recipe}", *(f"{k}={v}" for k, v in groups.items())])
    before, stated = as_keys(composed), user_keys_of(others, config_dir)
    # In fine-tuning, a key that is left out would be the source's, and not the recipe's.
    always = (*_ALWAYS_WRITTEN, "data") if config.train.init_from else _ALWAYS_WRITTEN
    written = {
        key: _from_anywhere(key, value)
        for key, value in as_keys(config).items()
        if key in stated or is_within(key, always) or value != before.get(key, ...)
    }
    if config.train.epochs is not None:  # A file's steps would otherwise replace the recipe's.
        written["train.epochs"] = config.train.epochs
    lines = [
        "# @package _global_",
        "# Proposed by `unet3d audit`.",
        *(f"# {remark}" for remark in (*remarks, *_HEADER)),
        "defaults:",
        f"  - {recipe} # the recipe",
        "  - _self_",
        *(f"  - override /{group}: {choice}" for group, choice in groups.items()),
        "",
        yaml.dump(nested(written), Dumper=_Dumper, sort_keys=False, allow_unicode=True),
    ]
    return "\n".join(lines)
