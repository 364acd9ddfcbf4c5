"""A config as dotted keys, and back. Imports no torch, so that a mistake is refused at once."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from functools import cache, reduce
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from unet3d.config.files import CONFIG_DIR, GROUPS
from unet3d.config.schema import Config
from unet3d.config.types import Mark, as_written, is_wrong_type
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.plugins import TARGET, portable

_TABLES = ("data.label_names",)  # Their own keys are the user's words.
_ADAPTER = TypeAdapter(Config)


def key_of(override: str) -> str:
    """Return the key that an override such as `+train.steps=5` sets."""
    return override.lstrip("+").partition("=")[0]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and value and f"{prefix}{key}" not in _TABLES
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


@cache
def defaults() -> Mapping[str, Any]:
    tree = yaml.safe_load((CONFIG_DIR / "config.yaml").read_text())
    del tree["defaults"]
    return flatten(tree)


def as_tree(config: Any) -> dict[str, Any]:
    """A config, or a section of one, as its YAML has it."""
    return asdict(config, dict_factory=as_written)


def as_keys(config: Config) -> dict[str, Any]:
    return flatten(as_tree(config))


def comparable(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A class is the same wherever its file now lies."""
    return {k: portable(v) if v and k.endswith(TARGET) else v for k, v in keys.items()}


@cache
def marks_of(key: str) -> set[Mark]:
    kind: Any = Config
    marks: set[Mark] = set()
    for name in key.split("."):
        kind = get_type_hints(kind, include_extras=True).get(name) if is_dataclass(kind) else None
        if get_origin(kind) is Annotated:
            kind, *notes = get_args(kind)
            marks |= {note for note in notes if isinstance(note, Mark)}
    return marks - {Mark.FIXED} if Mark.FREE in marks else marks


def is_path_key(key: str) -> bool:
    return Mark.PATH in marks_of(key) or key.endswith(TARGET)


def without_paths(keys: Mapping[str, Any]) -> dict[str, Any]:
    """For what leaves the run folder. The options of a user's own class may be paths too."""
    return {
        key: value
        for key, value in comparable(keys).items()
        if Mark.PATH not in marks_of(key)
        and key.partition(".")[0] != "run"
        and (key in defaults() or not re.search(r"[/\\]|\.[A-Za-z]", repr(value)))
    }


def plugin_section(key: str) -> str | None:
    """The section with a `_target_` that this key lies in, if any."""
    sections = (name.removesuffix(f".{TARGET}") for name in defaults() if name.endswith(TARGET))
    return next((section for section in sections if key.startswith(f"{section}.")), None)


def unknown_key(key: str) -> InputError:
    known = [*defaults(), *GROUPS]
    same_leaf = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    close = same_leaf or difflib.get_close_matches(key, known, n=2, cutoff=0.7)
    hint = f"Did you mean {' or '.join(close)}?" if close else "See `unet3d train --print-config`."
    return InputError(f"{key} is not a config key. {hint}")


def _place(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value


def nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        _place(tree, key, value)
    return tree


def from_keys(keys: Mapping[str, Any], stored: bool = False) -> Config:
    """Keys that are not declared are the arguments of a chosen class, or else mistakes."""
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        section = plugin_section(key)
        if key == f"{section}.{TARGET}":
            if value is None and defaults()[key]:
                raise InputError(f"{key} has no value. Name a class, or leave the key out.")
            _place(tree, f"{section}.class_name", value)
            _place(tree, f"{section}.options", {})
    for key, value in keys.items():
        section = plugin_section(key)
        target = keys.get(f"{section}.{TARGET}")
        if key in defaults():
            _place(tree, key, value)
        elif section and isinstance(target, str) and target != defaults()[f"{section}.{TARGET}"]:
            _place(tree, key.replace(section, f"{section}.options", 1), value)
        else:
            raise unknown_key(key)
    try:
        return _ADAPTER.validate_python(tree, context={"stored": stored})
    except ValidationError as error:
        problems = list(dict.fromkeys(map(_in_words, error.errors())))
        raise InputError(f"The config cannot be used:\n{bullet_list(problems)}") from None


def with_keys(config: Config, keys: Mapping[str, Any]) -> Config:
    return from_keys({**as_keys(config), **keys})


def _in_words(problem: Any) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    key, value = key.replace("class_name", TARGET), problem["input"]
    if is_wrong_type(problem):
        return f"{key} has a value of the wrong type, {value!r}. {problem['msg']}."
    verb = "holds" if isinstance(problem["loc"][-1], int) else "is"
    fix = re.sub(r"^Value error, | after validation", "", problem["msg"])
    return f"{key} {verb} {value!r}. {re.sub(r'^(Input|List) should', 'It must', fix)}."
