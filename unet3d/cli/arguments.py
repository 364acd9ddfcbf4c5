"""Arguments that several verbs share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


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
