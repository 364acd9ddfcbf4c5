"""Arguments that several verbs share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unet3d.config.files import GROUPS, choices
from unet3d.model_kind import all_kinds
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import require_utf8

_LARGEST = 1e6  # Of minutes, hours or millimetres.


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def positive(text: str) -> int:
    if not ((number := _number(text)) >= 1 and number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(number)


def at_most(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if (number := positive(text)) > limit:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {limit:,}")
        return number

    return count


def not_negative(text: str) -> float:
    if not (number := _number(text)) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 2.5")
    if number >= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text} is not below the limit of {_LARGEST:,.0f}")
    return number


def gibibytes(text: str) -> float:
    """Cards are sold in GB and built in GiB, so both mean GiB."""
    found = re.fullmatch(r"(\d+\.?\d*) *(g|gb|gib)?", text.lower())
    if not found or not 0 < float(found[1]) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a card's memory, such as 24GB")
    return float(found[1])


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def require_present(options: argparse.Namespace, *names: str) -> None:
    """These flags' paths, before the seconds that the imports take."""
    for name in names:
        if (path := getattr(options, name)) is not None and not path.exists():
            raise InputError(f"--{name.replace('_', '-')}: {path} does not exist. Check the path.")


def require_window(window: list[int] | None) -> None:
    if window and not -32768 <= window[0] < window[1] <= 32767:
        raise InputError(f"--window is {window}. Use LOW HIGH, low below high.")


def require_model(path: Path) -> None:
    require_utf8(path, "RUN")
    if not any((path / each).exists() for each in ("model", "model_index.json", "split.json")):
        raise InputError(
            f"{path} {'holds no exported model' if path.exists() else 'does not exist'}. Give a "
            "run folder that has reached its first checkpoint, or the `model` folder inside one."
        )


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    groups = (f"  {group + '=':<13}{', '.join(choices(group))}" for group in GROUPS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n".join(["config groups (experiment= also takes a file):", *groups])
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="as in experiment=prostate data.root=DIR"
    )
    parser.add_argument(
        "--config-dir",
        type=user_path,
        metavar="DIR",
        help="a folder with your own configs, such as DIR/experiment/mine.yaml",
    )


def add_kind_flags(parser: argparse.ArgumentParser, verb: str) -> None:
    for kind in all_kinds():
        group = parser.add_argument_group(f"for {kind.title}")
        for flag, settings in kind.flags.get(verb, {}).items():
            group.add_argument(flag, **settings)


def kind_flags(options: argparse.Namespace, verb: str) -> dict[str, Any]:
    """Return those of the kinds' flags that are given, by their names without the dashes."""
    names = [flag.lstrip("-") for kind in all_kinds() for flag in kind.flags.get(verb, {})]
    values = {name: getattr(options, name.replace("-", "_")) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _checkpoint(text: str) -> str:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not latest, best or a step")
    return text


def add_model_arguments(parser: argparse.ArgumentParser, samples: bool = True) -> None:
    """For the verbs that run a trained model."""
    add = parser.add_argument
    seeded = "names the series of samples" if samples else "chooses the noise"
    add("--seed", type=int, default=0, help=f"{seeded} (default: 0)")
    if samples:
        add("--steps", type=positive, help="sampling steps (default: the model's own)")
    add(
        "--checkpoint",
        type=_checkpoint,
        help="best, latest or a step (default: best if the run scored its samples, or else latest)",
    )
    add_hardware_arguments(parser)


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    """Where a model runs, and whether its own code may."""
    add = parser.add_argument
    add("--trust-remote-code", action="store_true", help="run the model's code from outside unet3d")
    add("--device", choices=("auto", "cuda", "cpu"), default="auto")
    add("--precision", choices=("auto", "fp32", "fp16", "bf16"), default="auto")
