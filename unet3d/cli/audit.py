"""Check a folder of scans, show them as the model will see them, and propose a config."""

import argparse
import json
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from unet3d.checks.planner.targets import CARDS, Target, choose_target, local_target
from unet3d.cli.arguments import add_config_arguments, gibibytes, not_negative, positive, user_path
from unet3d.runtime.console import printable, say
from unet3d.runtime.errors import ExitStatus, InputError
from unet3d.runtime.limits import require_holdable
from unet3d.runtime.memory import GIB
from unet3d.runtime.outputs import claim_files
from unet3d.runtime.ownership import Ledger, is_page_of, require_writable

if TYPE_CHECKING:
    from unet3d.checks.audit.result import Audit
    from unet3d.config.schema import Config

# With any of these, the grid and the window are already settled.
_PRESETS = ("experiment", "data", "train.init_from")
_STRATEGY = ("experiment", "space", "model", "data.patch")
_CASCADE_SECONDS = 10 * 60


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
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--insert", metavar="LABEL", help="propose a model that inserts such lesions into scans")
    kind(
        "--cascade",
        action=argparse.BooleanOptionalAction,
        help="reach the scans' own spacing by super-resolution (default: where it wins)",
    )
    length = parser.add_mutually_exclusive_group().add_argument
    length("--minutes", type=not_negative, help="size the run to take this long")
    length("--hours", type=not_negative, help="the same, in hours")
    add(
        "--overwrite",
        action="store_true",
        help="replace a config that it wrote, unless you edited it",
    )
    add("--json", action="store_true", help="print one JSON object")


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


def _wants_cascade(
    options: argparse.Namespace, config: "Config", keys: list[str], card: Target | None
) -> bool:
    """Before the scans are read, this also refuses what no cascade can do."""
    from unet3d.config.cascade import cascade_obstacles
    from unet3d.config.chosen import is_within

    obstacles = list(cascade_obstacles(config))
    if config.train.init_from and options.write_config:
        obstacles.append(
            "A cascade that is fine-tuned takes its config from its source. Drop --write-config, "
            f"and train with train.init_from={config.train.init_from} data.root={options.root}."
        )
    if config.cascade.coarse and options.write_config:
        obstacles.append("The audit proposes a base model too. Set cascade.coarse when you train.")
    if options.cascade or config.cascade.factors:
        if obstacles:
            raise InputError(" ".join(obstacles))
        return True
    # It has been measured on CT and on a CPU alone.
    is_measured = config.data.modality == "ct" and card is None
    has_time = (_seconds(options) or 0) >= _CASCADE_SECONDS
    names_a_strategy = any(is_within(key, _STRATEGY) for key in keys)
    is_open = options.cascade is None and not (obstacles or names_a_strategy)
    return is_open and is_measured and has_time


def _write_config(
    options: argparse.Namespace,
    audit: "Audit",
    config: "Config",
    card: Target | None,
    is_cascade: bool,
) -> None:
    from unet3d.jobs.cascade_proposal import propose_cascade
    from unet3d.jobs.lesion_proposal import propose_lesion_model
    from unet3d.jobs.proposal import Request, propose_experiment

    request = Request(
        options.overrides, options.config_dir, card, not options.gpu, _seconds(options)
    )
    propose = propose_cascade if is_cascade else propose_experiment
    if config.inserts_lesions:
        propose = propose_lesion_model
    proposal = propose(audit, config, request)
    _write(options.write_config, "--write-config", proposal.text)
    words = shlex.join([f"experiment={options.write_config}", *proposal.overrides])
    command = f"accelerate launch -m unet3d.train {words}"
    if proposal.needs_autoencoder:
        command = (
            f"{command} train.part=autoencoder run.dir=runs/autoencoder\n"
            f"Then: {command} space.autoencoder=runs/autoencoder"
        )
    say(f"Config: {options.write_config}, in {' '.join(proposal.notes)}\nNext: {command}")


def _recipe(options: argparse.Namespace, keys: list[str]) -> "Config":
    """Return the config that the scans are read with, and that the proposal starts from."""
    from unet3d.config.load import load_config
    from unet3d.config.schema import PAIRED

    def load(*experiment: str) -> "Config":
        return load_config([*experiment, *options.overrides], options.config_dir)

    if options.insert is not None:
        config = load() if "experiment" in keys else load("experiment=lesions")
        if not config.inserts_lesions:
            raise InputError("--insert has its own recipe. Leave experiment and condition out.")
        return replace(
            config, data=replace(config.data, crop=options.insert, labels=[options.insert])
        )
    config = load()
    if options.write_config and "experiment" not in keys:  # Its augmentation is part of the recipe.
        return load(
            f"experiment={'translate' if config.condition.class_name in PAIRED else 'quick'}"
        )
    return config


def run(options: argparse.Namespace) -> int:
    _check_paths(options)
    card = _card(options)
    keys = [override.lstrip("+").partition("=")[0] for override in options.overrides]
    config = _recipe(options, keys)
    require_holdable("data.shape", config.data.shape)
    from unet3d.checks.audit import page
    from unet3d.checks.audit.lesions import propose_lesion_grid, without_healthy_scans
    from unet3d.checks.audit.proposal import (
        SPACING_TOLERANCE,
        propose_grid,
        propose_modality,
        propose_window,
    )
    from unet3d.checks.audit.result import Proposer, run_audit
    from unet3d.checks.audit.stages import propose_final_grid
    from unet3d.config.schema import PAIRED

    data = replace(config.data, root=str(options.root.absolute()))
    needs = {}
    if config.condition.class_name or config.condition.name != "none":
        from unet3d.config.build import blueprint  # Slow to import.

        needs = blueprint(config).case_needs()
    if data.modality == "ct" and not {"experiment", "data.modality", "train.init_from"} & set(keys):
        data = propose_modality(data, needs.get("reads", {}))
    is_cascade = _wants_cascade(options, replace(config, data=data), keys, card)
    gpu_gib = None if card is None else card.memory / GIB
    proposers: list[Proposer] = []
    if not set(keys) & {*_PRESETS, "data.shape", "data.spacing"}:
        if "data.spacing_tolerance" not in keys and not config.inserts_lesions:
            data = replace(data, spacing_tolerance=SPACING_TOLERANCE)
        if config.inserts_lesions:
            proposers.append(propose_lesion_grid)
        elif is_cascade:
            proposers.append(partial(propose_final_grid, on_a_card=card is not None))
        else:
            proposers.append(partial(propose_grid, gpu_gib=gpu_gib))
    if not set(keys) & {*_PRESETS, "data.window"}:
        proposers.append(propose_window)
    is_paired = config.condition.class_name in PAIRED
    fit_scale = (
        bool(options.write_config)
        and not is_paired
        and not config.train.init_from
        and not any(k.startswith("data.intensity") for k in keys)
    )
    audit = run_audit(data, config.split_seed, proposers, fit_scale, **needs)
    if options.insert:
        audit = without_healthy_scans(audit, options.insert)

    print(json.dumps(audit.as_json()) if options.json else printable(str(audit)), flush=True)
    _write(options.html, "--html", page.render(audit))
    say(f"Page: {options.html}. It shows real scans and their names: treat it as patient data.")
    if options.write_config and audit.survey.cached:
        _write_config(options, audit, config, card, is_cascade)
    return ExitStatus.BAD_INPUT if audit.survey.errors else ExitStatus.DONE
