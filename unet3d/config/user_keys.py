"""Which keys the user set, as opposed to those that a default or a packaged recipe filled in."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from unet3d.config.experiments import find_experiment, package_of
from unet3d.config.files import CONFIG_DIR, GROUPS
from unet3d.config.keys import flatten, is_path_key

# The packaged experiments that say how to train, and not what for. Their grid, scale and space are
# only starting points. Those that name a task, as `translate` does, count as the user's choice.
RECIPES = (
    *("atlas", "atlas-quick", "autoencoder", "demo", "full", "large", "overfit"),
    *("prostate", "prostate-fast", "quick", "smoke"),
)
_PACKAGED = (*RECIPES, "cascade", "denoise", "lesions", "thick-slices", "translate")
# An empty section says nothing, and the audit leaves the autoencoder to be filled in.
_BLANK = (*GROUPS, "train", "data.augment", "data.intensity", "space.autoencoder")


def is_within(key: str, names: Iterable[str]) -> bool:
    """Whether `key` is one of these keys, or lies in one of these sections."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


@dataclass(frozen=True)
class UserKeys:
    keys: Collection[str]  # A section's name stands for all its keys.
    typed: Collection[str]  # Those that are not merely implied by a packaged experiment or a group.
    names_experiment: bool

    def __contains__(self, key: str) -> bool:
        return is_within(key, self.keys)


def _file_keys(group: str, name: str, config_dir: Path | None, implied: bool) -> set[str]:
    """The keys that one choice of a group states, with those of the files that it builds on."""
    folders = [folder / group for folder in (CONFIG_DIR, config_dir) if folder]
    files = [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders]
    is_experiment = group == "experiment"
    if is_experiment and (found := find_experiment(name, config_dir)):
        files.insert(0, found)
    file = next(filter(Path.is_file, files), None)
    ignored = RECIPES if implied else _PACKAGED
    if file is None or (file.parent == CONFIG_DIR / "experiment" and file.stem in ignored):
        return set()
    with file.open("rb") as stream:
        tree: Any = OmegaConf.to_container(OmegaConf.load(stream))
    included = tree.pop("defaults", None) or []
    package = package_of(file, "_global_" if is_experiment else group)
    stated = flatten(tree, "" if package == "_global_" else f"{package}.")
    keys = {key for key, value in stated.items() if value or key not in _BLANK}
    if group == "diffusion" and implied:
        keys.add(group)  # Such a recipe holds together, down to the defaults that it keeps.
    for entry in included:
        if isinstance(entry, dict):  # As in {"override /space": "wavelet"}.
            ((words, choice),) = entry.items()
            keys |= _choice_keys(words.split()[-1].lstrip("/"), choice, config_dir, implied)
        elif entry not in ("_self_", name):
            keys |= _file_keys(group, entry.removeprefix(f"/{group}/"), config_dir, implied)
    return keys


def _choice_keys(group: str, choice: object, config_dir: Path | None, implied: bool) -> set[str]:
    names = choice if isinstance(choice, list) else [choice]
    return {key for name in names for key in _file_keys(group, str(name), config_dir, implied)}


def user_keys_of(overrides: Sequence[str], config_dir: Path | None) -> UserKeys:
    """From the command line, and from the files that it names. Hydra has accepted them all."""
    keys: set[str] = set()
    typed: set[str] = set()
    names_experiment = False
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        value: object = text
        if text.startswith(("{", "[")) and not is_path_key(key) and key != "experiment":
            value = OverridesParser.create().parse_override(f"{key}={text}").value()
        if key in GROUPS and not isinstance(value, dict):
            keys |= _choice_keys(key, value, config_dir, implied=True)
            typed |= _choice_keys(key, value, config_dir, implied=False)
        else:
            typed |= flatten({key: value}).keys()
        names_experiment |= key == "experiment"
    return UserKeys(keys | typed, typed, names_experiment)
