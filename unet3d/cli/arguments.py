"""Arguments that several verbs share."""

import argparse
import re
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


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
