"""Check a folder of scans, show them as the model will see them, and propose a config."""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from unet3d.checks.planner.targets import CARDS, Target, choose_target, local_target
from unet3d.cli.arguments import (
    add_config_arguments,
    add_kind_flags,
    gibibytes,
    kind_flags,
    not_negative,
    positive,
    user_path,
)
from unet3d.config.load import load_config
from unet3d.runtime.console import printable, say
from unet3d.runtime.errors import ExitStatus, InputError
from unet3d.runtime.limits import require_holdable
from unet3d.runtime.memory import GIB
from unet3d.runtime.outputs import claim_files
from unet3d.runtime.ownership import Ledger, is_page_of, require_writable

if TYPE_CHECKING:
    from unet3d.jobs.propose.proposer import Proposer

_AUTOENCODER_STEPS = 40_000  # It sees only patches, so the cohort does not limit its length.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", type=user_path, metavar="DIR", help="a folder of scans, or a CSV manifest")
    add_config_arguments(parser)
    add(
        "--html",
        type=user_path,
        default=Path("audit.html"),
        metavar="FILE",
        help="default: audit.html",
    )
    add(
        "--write-config", type=user_path, metavar="FILE", help="write an experiment for these scans"
    )
    add("--memory", type=gibibytes, help="size it for a card, as in 24GB (default: this machine)")
    add("--gpu", type=str.lower, help=f"size it for one of {', '.join(CARDS)}")
    add("--gpus", type=positive, help="how many cards the run will have")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--minutes", type=not_negative, help="the longest that the run may take")
    length("--hours", type=not_negative, help="the same, in hours")
    add(
        "--overwrite",
        action="store_true",
        help="replace a config that it wrote, unless you edited it",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_kind_flags(parser, "audit")


def _ledger(path: Path) -> Ledger:
    def is_marked(file: Path) -> bool:
        return is_page_of("audit", file) or b"# Written by `unet3d audit`" in file.read_bytes()

    return Ledger(path.parent, "audit", is_marked)


def _write(path: Path, flag: str, text: str) -> None:
    with claim_files(path.parent, flag, [path.name]):
        _ledger(path).write_text(path, text)


def _check_paths(options: argparse.Namespace) -> None:
    config = options.write_config
    if not options.root.exists():
        raise InputError(f"{options.root} is neither a folder nor a file. Point at your scans.")
    if (seconds := _seconds(options)) is not None and not (config and seconds):
        raise InputError("--minutes and --hours need a time above 0, and --write-config FILE.")
    if config and config.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--write-config: {config} does not end in .yaml. Rename it.")
    for flag, path in {"--write-config": config, "--html": options.html}.items():
        if path:
            _ledger(path).require(path, flag)
            require_writable(path.parent, flag)
    if config and config.exists() and not options.overwrite:
        raise InputError(f"--write-config: {config} exists. Choose another, or pass --overwrite.")


def _seconds(options: argparse.Namespace) -> float | None:
    if options.minutes is not None:
        return 60 * options.minutes
    return None if options.hours is None else 3600 * options.hours


def _card(options: argparse.Namespace) -> Target | None:
    """The card to size the run for, or None for this machine's CPU."""
    here = local_target()
    if options.gpu:
        return choose_target(options.gpu, options.memory, options.gpus)
    if here.capability is not None:
        memory = options.memory * GIB if options.memory else here.memory
        return replace(here, memory=memory, processes=options.gpus or here.processes)
    if options.memory and _seconds(options):
        raise InputError(
            "--memory does not say how fast the card is, and this machine has none to time. Name "
            f"it with --gpu: {', '.join(CARDS)}."
        )
    if options.gpus and not options.memory:
        raise InputError("--gpus counts cards, and this machine has none. Name one with --gpu.")
    return choose_target(None, options.memory, options.gpus) if options.memory else None


def _write_config(path: Path, proposer: "Proposer") -> None:
    proposal = proposer.proposal()
    _write(path, "--write-config", proposer.experiment_file(proposal))
    command = f"accelerate launch -m unet3d.train {shlex.quote(f'experiment={path}')}"
    if proposal.config.needs_autoencoder:
        is_asked = proposer.asked.keys() & {"train.steps", "train.epochs"}
        length = "" if is_asked else f" train.steps={_AUTOENCODER_STEPS}"
        command = (
            f"{command} train.part=autoencoder{length} run.dir=runs/autoencoder\n"
            f"Then: {command} space.autoencoder=runs/autoencoder"
        )
    say(f"Config: {path}, in {' '.join(proposal.notes)}\nNext: {command}")


def run(options: argparse.Namespace) -> int:
    _check_paths(options)
    card = _card(options)
    if shapes := [each for each in options.overrides if each.startswith("data.shape=")]:
        require_holdable("data.shape", load_config(shapes).data.shape)  # Before the slow imports.
    from unet3d.checks.audit import page
    from unet3d.jobs.propose.proposer import proposer_for
    from unet3d.jobs.propose.request import Budget, Request

    request = Request(
        root=options.root,
        overrides=options.overrides,
        config_dir=options.config_dir,
        flags=kind_flags(options, "audit"),
        writes=options.write_config is not None,
        budget=Budget(card, is_here=not options.gpu, seconds=_seconds(options)),
    )
    proposer = proposer_for(request)
    audit = proposer.audit
    print(json.dumps(audit.as_json()) if options.json else printable(str(audit)), flush=True)
    _write(options.html, "--html", page.render(audit))
    say(f"Page: {options.html}. It shows real scans and their names: treat it as patient data.")
    if options.write_config and audit.survey.cached:
        _write_config(options.write_config, proposer)
    return ExitStatus.BAD_INPUT if audit.survey.errors else ExitStatus.DONE
