"""Which keys the user set, as opposed to those that a default or a packaged recipe filled in."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from unet3d.config.experiments import find_experiment, package_of
from unet3d.config.files import CONFIG_DIR, GROUPS
from unet3d.config.keys import flatten

# The packaged experiments that say how to train, and not what for. Their grid, scale and space are
# only starting points. Those that name a task, as `translate` does, count as the user's choice.
RECIPES = (
    *("autoencoder", "demo", "full", "large", "overfit"),
    *("prostate", "prostate-fast", "quick", "smoke"),
)


def is_within(key: str, names: Iterable[str]) -> bool:
    """Whether `key` is one of these keys, or lies in one of these sections."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


@dataclass(frozen=True)
class Chosen:
    keys: Collection[str]  # A section's name stands for all its keys.
    names_experiment: bool

    def __contains__(self, key: str) -> bool:
        return is_within(key, self.keys)


def _read(file: Path, package: str) -> tuple[set[str], list[Any]]:
    """Return the dotted keys that a config file states, and its defaults list."""
    tree = yaml.safe_load(file.read_bytes()) or {}
    included = tree.pop("defaults", None) or []
    package = package_of(file, package)
    stated = flatten(tree, "" if package == "_global_" else f"{package}.")
    # An empty section says nothing, and the audit leaves the autoencoder to be filled in.
    blank = (*GROUPS, "train", "data.augment", "data.intensity", "space.autoencoder")
    return {key for key, value in stated.items() if value or key not in blank}, included


def _group_keys(group: str, name: str, config_dir: Path | None) -> set[str]:
    folders = [folder / group for folder in (CONFIG_DIR, config_dir) if folder]
    files = [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders]
    file = next(filter(Path.is_file, files), None)
    keys = _read(file, group)[0] if file else set()
    # A diffusion recipe holds together, down to the keys that it leaves at their defaults.
    return keys | {group} if group == "diffusion" else keys


def _experiment_keys(name: str, config_dir: Path | None) -> set[str]:
    if (file := find_experiment(name, config_dir)) is None:
        return set()
    keys, included = _read(file, "_global_")
    parents = []
    for entry in included:
        if isinstance(entry, dict):
            for words, choice in entry.items():  # As in {"override /space": "wavelet"}.
                keys |= _group_keys(words.split()[-1].lstrip("/"), str(choice), config_dir)
        elif entry != "_self_":
            parents.append(str(entry).rpartition("/")[2])
    if file.parent == CONFIG_DIR / "experiment" and file.stem in RECIPES:
        return set()
    for parent in parents:
        if find_experiment(parent, config_dir) != file:
            keys |= _experiment_keys(parent, config_dir)
    return keys


def chosen_by(overrides: Sequence[str], config_dir: Path | None) -> Chosen:
    """From the command line, and from the files that it names. Hydra has accepted them all."""
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    keys: set[str] = set()
    for key, value in given.items():
        if key == "experiment":
            keys |= _experiment_keys(value, config_dir)
        elif key in GROUPS:
            keys |= _group_keys(key, value, config_dir)
        else:
            keys.add(key)
    return Chosen(keys, "experiment" in given)
