"""Check a folder of scans, show them as the model will see them, and propose a config."""

import argparse
import json
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unet3d.checks.planner.targets import CARDS, Target, choose_target, local_target
from unet3d.cli.arguments import add_config_arguments, gibibytes, not_negative, positive, user_path
from unet3d.config.files import choices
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
_NETWORK = ("model._target_", "model.block_out_channels", "model.down_block_types")
_AUTOENCODER_STEPS = 40_000  # It sees only patches, so the cohort does not limit its length.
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
    length("--minutes", type=not_negative, help="the longest that the run may take")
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
    from unet3d.kinds.cascade.parts import cascade_obstacles
    from unet3d.config.user_keys import is_within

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


def _named_experiment(overrides: list[str]) -> str | None:
    names = [each.partition("=")[2] for each in overrides if each.startswith("experiment=")]
    return names[-1] if names else None


def _recipe_name(options: argparse.Namespace, config: "Config", card: Target | None) -> str:
    """Return the packaged experiment that the written file builds on."""
    if (named := _named_experiment(options.overrides)) in choices("experiment"):
        return str(named)
    if config.inserts_lesions:
        return "lesions"
    return "quick" if card is None else "full"


def _given(options: argparse.Namespace, card: Target | None) -> "Config":
    """Return the config that the scans are read with, and that the proposal starts from."""
    from unet3d.config.load import load_config
    from unet3d.config.schema import PAIRED

    def load(*experiment: str) -> "Config":
        return load_config([*experiment, *options.overrides], options.config_dir)

    is_named = _named_experiment(options.overrides) is not None
    if options.insert is not None:
        config = load() if is_named else load("experiment=lesions")
        if not config.inserts_lesions:
            raise InputError("--insert has its own recipe. Leave experiment and condition out.")
        return replace(
            config, data=replace(config.data, crop=options.insert, labels=[options.insert])
        )
    if is_named or not options.write_config:
        return load()
    config = load("experiment=quick" if card is None else "experiment=full")
    return load("experiment=translate") if config.condition.class_name in PAIRED else config


def _asked(options: argparse.Namespace, config: "Config") -> dict[str, Any]:
    """Return the keys that the user set, except those of `data` that the audit itself keeps."""
    from unet3d.config.user_keys import user_keys_of, is_within
    from unet3d.config.keys import as_keys
    from unet3d.config.schema import PAIRED

    named = _named_experiment(options.overrides)
    overrides = [each for each in options.overrides if each != f"experiment={named}"]
    if named is None and config.condition.class_name in PAIRED:
        overrides.append("experiment=translate")
    elif named not in (None, *choices("experiment")):  # A packaged one's lengths may be changed.
        overrides.append(f"experiment={named}")
    chosen = user_keys_of(overrides, options.config_dir)
    asked = {
        key: value
        for key, value in as_keys(config).items()
        if key in chosen
        and (not is_within(key, ["data"]) or is_within(key, ["data.augment", "data.patch"]))
    }
    if _seconds(options) and (clocks := asked.keys() & {"train.minutes", "cascade.minutes"}):
        raise InputError(f"{min(clocks)} is set, and so is --minutes or --hours. Keep one.")
    return asked


def _write_config(
    options: argparse.Namespace,
    audit: "Audit",
    config: "Config",
    card: Target | None,
    is_cascade: bool,
) -> None:
    from unet3d.jobs.propose.experiment_file import experiment_yaml
    from unet3d.kinds.cascade.proposal import propose_cascade
    from unet3d.jobs.lesion_proposal import propose_lesion_model
    from unet3d.jobs.propose.sizing import Request, needs_autoencoder, propose_experiment

    asked = _asked(options, config)
    keeps_network = bool(
        _named_experiment(options.overrides) or config.train.init_from or asked.keys() & _NETWORK
    )
    request = Request(asked, keeps_network, card, not options.gpu, _seconds(options))
    propose = propose_cascade if is_cascade else propose_experiment
    if config.inserts_lesions:
        propose = propose_lesion_model
    proposal = propose(audit, config, request)
    machine = f"{card.processes} x {card.name}" if card else "a CPU. For a card, pass --gpu"
    strategy, *others = proposal.notes
    remarks = [f"It is sized for {machine}.", f"It trains in {strategy}", *others]
    recipe = _recipe_name(options, config, card)
    text = experiment_yaml(recipe, proposal.config, options.overrides, options.config_dir, remarks)
    _write(options.write_config, "--write-config", text)
    experiment = shlex.quote(f"experiment={options.write_config}")
    command = f"accelerate launch -m unet3d.train {experiment}"
    if needs_autoencoder(proposal.config):
        is_asked = asked.keys() & {"train.steps", "train.epochs"}
        length = "" if is_asked else f" train.steps={_AUTOENCODER_STEPS}"
        command = (
            f"{command} train.part=autoencoder{length} run.dir=runs/autoencoder\n"
            f"Then: {command} space.autoencoder=runs/autoencoder"
        )
    say(f"Config: {options.write_config}, in {' '.join(proposal.notes)}\nNext: {command}")


def _leaves_labels_open(options: argparse.Namespace, config: "Config") -> bool:
    """Say whether a config is to be written, and nothing has settled its condition."""
    is_named = _named_experiment(options.overrides) or config.train.init_from or options.insert
    if not options.write_config or is_named or config.trains_autoencoder:
        return False
    return not _asked(options, config).keys() & {"condition.name", "condition._target_"}


def _case_needs(config: "Config") -> dict[str, Any]:
    if config.condition.class_name is None and config.condition.name == "none":
        return {}
    from unet3d.config.build import blueprint  # Slow to import.

    return blueprint(config).case_needs()


def _audit(
    options: argparse.Namespace,
    config: "Config",
    keys: list[str],
    card: Target | None,
    is_cascade: bool,
) -> "Audit":
    """Read the scans, and fit to them whichever settings of `data` the user left open."""
    from unet3d.checks.audit import proposal
    from unet3d.kinds.lesions.proposal import propose_lesion_grid, without_healthy_scans
    from unet3d.checks.audit.result import Proposer, ScaleProposer, run_audit
    from unet3d.kinds.cascade.grids import propose_final_grid
    from unet3d.config.user_keys import user_keys_of, is_within
    from unet3d.config.schema import PAIRED

    data, asked = config.data, _asked(options, config)
    proposers: list[Proposer] = []
    if not set(keys) & {*_PRESETS, "data.shape", "data.spacing"}:
        if "data.spacing_tolerance" not in keys and not config.inserts_lesions:
            data = replace(data, spacing_tolerance=proposal.SPACING_TOLERANCE)
        if config.inserts_lesions:
            proposers.append(propose_lesion_grid)
        elif is_cascade:
            proposers.append(partial(propose_final_grid, on_a_card=card is not None))
        else:
            gpu_gib = None if card is None else card.memory / GIB
            shaping = {key: value for key, value in asked.items() if not is_within(key, ["model"])}
            proposers.append(partial(proposal.propose_grid, gpu_gib=gpu_gib, asked=shaping))
    if not set(keys) & {*_PRESETS, "data.window"} and not config.space.autoencoder:
        proposers.append(proposal.propose_window)
    scale_proposers: list[ScaleProposer] = []
    if options.write_config and not (config.train.init_from or config.space.autoencoder):
        chosen = user_keys_of(options.overrides, options.config_dir).keys
        is_set = any(is_within(key, ["data.intensity"]) for key in chosen)
        if not is_set and config.condition.class_name not in PAIRED:
            scale_proposers.append(proposal.propose_scale)
        scale_proposers.append(proposal.propose_air_margin)
    audit = run_audit(data, config.split_seed, proposers, scale_proposers, **_case_needs(config))
    return without_healthy_scans(audit, options.insert) if options.insert else audit


def run(options: argparse.Namespace) -> int:
    _check_paths(options)
    card = _card(options)
    keys = [override.lstrip("+").partition("=")[0] for override in options.overrides]
    config = _given(options, card)
    require_holdable("data.shape", config.data.shape)
    from unet3d.checks.audit import page
    from unet3d.jobs.propose.data import has_masks, propose_modality

    data = replace(config.data, root=str(options.root.absolute()), phantoms=0)
    if data.modality == "ct" and not {"experiment", "data.modality", "train.init_from"} & set(keys):
        data = propose_modality(data, _case_needs(config).get("reads", {}))
    config = unlabelled = replace(config, data=data)
    is_cascade = _wants_cascade(options, config, keys, card)
    adds_labels = _leaves_labels_open(options, config) and has_masks(data)
    if adds_labels:
        options.overrides = [*options.overrides, "condition=joint"]
        config = replace(_given(options, card), data=data)
    audit = _audit(options, config, keys, card, is_cascade)
    if adds_labels and not any(any(case.label_values) for case in audit.survey.cached.values()):
        options.overrides, config = options.overrides[:-1], unlabelled  # Every mask is empty.
    elif adds_labels:
        say("The scans have masks, so the model draws labels too. For none, add condition=none.")

    print(json.dumps(audit.as_json()) if options.json else printable(str(audit)), flush=True)
    _write(options.html, "--html", page.render(audit))
    say(f"Page: {options.html}. It shows real scans and their names: treat it as patient data.")
    if options.write_config and audit.survey.cached:
        _write_config(options, audit, config, card, is_cascade)
    return ExitStatus.BAD_INPUT if audit.survey.errors else ExitStatus.DONE
