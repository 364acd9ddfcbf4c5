"""Arguments that several verbs share."""

import argparse
import re
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def not_negative(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}\.?\d*|\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def gibibytes(text: str) -> float:
    """Cards are sold in GB and built in GiB, so both mean GiB."""
    found = re.fullmatch(r"(\d+\.?\d*) *(g|gb|gib)?", text.lower())
    if not found or not 0 < float(found[1]) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a card's memory, such as 24GB")
    return float(found[1])


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="as in experiment=prostate data.root=DIR"
    )
    parser.add_argument(
        "--config-dir",
        type=user_path,
        metavar="DIR",
        help="a folder with your own configs, such as DIR/experiment/mine.yaml",
    )


def _checkpoint(text: str) -> str:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not latest, best or a step")
    return text


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """For the verbs that run a trained model."""
    add = parser.add_argument
    add("--seed", type=int, default=0, help="names the series of samples (default: 0)")
    add("--steps", type=positive, help="sampling steps (default: the model's own)")
    add("--checkpoint", type=_checkpoint, default="latest", help="latest (default), best or a step")
    add("--device", choices=("auto", "cuda", "cpu"), default="auto")
    add("--precision", choices=("auto", "fp32", "fp16", "bf16"), default="auto")
