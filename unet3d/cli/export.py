"""Write a run's model so that it stands alone, with a model card and nothing of its patients."""

import argparse
import re

from unet3d.cli.arguments import (
    add_model_arguments,
    at_most,
    require_model,
    require_present,
    user_path,
)
from unet3d.runtime.console import say
from unet3d.runtime.folders import require_utf8
from unet3d.runtime.limits import MOST_SAMPLES
from unet3d.runtime.outputs import require_empty
from unet3d.runtime.ownership import require_writable


def _licence(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not an identifier such as cc-by-nc-4.0")
    return text.lower()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=user_path, metavar="RUN", help="a run folder")
    add("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--fp16", action="store_true", help="store the network in half the space")
    add("--license", type=_licence, metavar="ID", help="the model's licence, as in cc-by-nc-4.0")
    add("--anatomy", metavar="TEXT", help="what the scans show, as in 'head and neck'")
    add(
        "--count",
        type=at_most(MOST_SAMPLES),
        help="samples for the card (default: 32, or 4 a pair)",
    )
    add("--no-evaluation", action="store_true", help="give the card no figures, and need no scans")
    add("--allow-copies", action="store_true", help="export a model that copies, as patient data")
    add("--real", type=user_path, metavar="DIR", help="the run's scans, if they moved")
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> int:
    require_model(options.run)
    require_present(options, "real")
    require_utf8(out := options.out, "--out")
    require_empty(out, "export")
    require_writable(out, "--out")
    from unet3d.jobs.export.job import ExportOptions, export

    say(export(options.run, out, ExportOptions.of(options)))
    return 0
