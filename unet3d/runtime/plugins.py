"""The classes that a `_target_` names: the package's own, installed ones and users' files.

A target is `module.Class`. Once that module is found as a file, it becomes `path/module.py:Class`.
"""

import difflib
import hashlib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from unet3d.runtime.errors import InputError

TARGET = "_target_"
Base = TypeVar("Base")


def is_own(target: str) -> bool:
    """Tell whether a target is a public name of unet3d. No other code of ours may be named."""
    package, _, name = target.partition(".")
    return package == "unet3d" and name in import_module(package).__all__


def portable(target: str) -> str:
    """Return a target without its file's folder, which differs between machines."""
    file, colon, name = target.rpartition(":")
    return f"{Path(file).stem}.{name}" if colon else target


def file_of(target: str) -> Path:
    """The file that a located target names. For any other target, this is no file."""
    return Path(target.rpartition(":")[0])


def locate(target: str, folders: Iterable[Path]) -> str:
    file, _, name = target.rpartition(":" if ":" in target else ".")
    for folder in () if is_own(target) else folders:
        if (path := folder / Path(f"{file.removesuffix('.py')}.py").expanduser()).is_file():
            return f"{path.absolute()}:{name}"
    return target


def require_trust(source: object, targets: Iterable[str], trusted: bool) -> None:
    foreign = [portable(target) for target in targets if not is_own(target)]
    if foreign and not trusted:
        raise InputError(
            f"{source} needs code from outside unet3d: {', '.join(foreign)}. Loading it runs that "
            "code. If you trust it, pass --trust-remote-code, or trust_remote_code=True in Python."
        )


def _import_file(path: Path) -> ModuleType:
    """Named for its content, so that two models' files of one name do not clash."""
    source = path.read_bytes()
    name = f"unet3d_plugin_{hashlib.sha256(path.name.encode() + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        # The source is kept for the export, since the file may be edited during a long run.
        vars(module).update(__file__=str(path), __source__=source)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def find_class(section: str, target: str, base: type[Base]) -> type[Base]:
    place, separator, name = target.rpartition(":" if ":" in target else ".")
    try:
        found = getattr(
            _import_file(Path(place)) if separator == ":" else import_module(place), name
        )
    except Exception as error:  # A user's module may raise anything.
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename == place
        ]
        fix = "Name it as module.Class, where the module is installed or lies beside the experiment"
        if frames:
            fix = f"Mend line {frames[-1].lineno}. The file can import only installed modules"
        raise InputError(
            f"{section}.{TARGET}: cannot load {target} ({type(error).__name__}: {error}). {fix}."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{section}.{TARGET}: {target} must extend unet3d.{base.__name__}.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"{section}.{TARGET}: {target} must define {', '.join(missing)}.")
    return found


def arguments_for(
    section: str, kind: type, settings: Mapping[str, Any], shared: Collection[str] = ()
) -> dict[str, Any]:
    """The settings that `kind` takes. It may leave out those in `shared`, but no others."""
    parameters = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in settings:
        if not (takes_any or name in (*parameters, *shared, TARGET)):
            close = difflib.get_close_matches(name, parameters) or [*parameters] or ["none"]
            raise InputError(
                f"{section}.{name} is not an argument of {kind.__name__}, which takes "
                f"{', '.join(close)}."
            )
    for name, each in parameters.items():
        is_required = each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        if is_required and name not in settings:
            raise InputError(f"{section}.{name} has no value, and {kind.__name__} needs one.")
    return {k: v for k, v in settings.items() if k != TARGET and (takes_any or k in parameters)}


def instantiate(section: str, settings: Mapping[str, Any], base: type[Base], **given: Any) -> Base:
    """Build a section's class from its options and `given`, the package's own arguments."""
    kind = find_class(section, settings[TARGET], base)
    try:
        inspect.signature(kind).bind_partial(**given)
    except TypeError:
        raise InputError(
            f"{section}: {kind.__name__}.__init__ must take {' and '.join(given)}, and pass that "
            "on to its parent's."
        ) from None
    return kind(**arguments_for(section, kind, {**settings, **given}))


def source_of(kind: type) -> dict[str, bytes]:
    """The file that an export must carry for this class, by name. An installed one needs none."""
    module = vars(sys.modules[kind.__module__])
    path = Path(module.get("__file__") or "")
    if "__source__" in module:
        return {path.name: module["__source__"]}
    is_loose = path.name == f"{kind.__module__}.py" and "site-packages" not in path.parts
    return {path.name: path.read_bytes()} if is_loose else {}


def target_of(kind: type) -> str:
    if is_own(own := f"unet3d.{kind.__name__}") and kind.__module__.startswith("unet3d."):
        return own
    module = next(iter(source_of(kind)), kind.__module__).removesuffix(".py")
    return f"{module}.{kind.__name__}"


def require_own_class(source: object, stored: object, kind: type) -> None:
    """diffusers would load what a subclass saved as its parent, which computes something else."""
    if stored not in (None, *(each.__name__ for each in kind.__mro__)):
        raise InputError(
            f"{source} was saved by the class {stored}, and {kind.__name__} would compute "
            f"something else. Load it with {stored}.from_pretrained."
        )
