"""The `unet3d` command. Verbs import their heavy parts inside `run`, so `--help` is quick."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

import unet3d
from unet3d.cli import (
    anomaly,
    audit,
    cache,
    convert,
    doctor,
    evaluate,
    export,
    phantom,
    plan,
    reading,
    sample,
    train,
    utility,
)
from unet3d.runtime.console import say
from unet3d.runtime.errors import JobError, explained
from unet3d.runtime.memory import prefer_huge_pages
from unet3d.runtime.permissions import private_outputs
from unet3d.runtime.watchdog.outcome import tell_launcher

_VERBS = {
    "train": train,
    "sample": sample,
    "evaluate": evaluate,
    "reading": reading,
    "utility": utility,
    "export": export,
    "anomaly": anomaly,
    "phantom": phantom,
    "audit": audit,
    "convert": convert,
    "cache": cache,
    "plan": plan,
    "doctor": doctor,
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="unet3d", description=unet3d.__doc__)
    parser.add_argument("--version", action="version", version=unet3d.__version__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, module in _VERBS.items():
        verb = verbs.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(verb)
        if arguments and arguments[0] == name:  # Lets options stand between overrides.
            return verb.parse_intermixed_args(arguments[1:], argparse.Namespace(verb=name))
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    prefer_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explained(), private_outputs():
            return _VERBS[options.verb].run(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except JobError as error:
        status, message = error.status, str(error)
    say(message)
    tell_launcher(message, first=True)
    return status
