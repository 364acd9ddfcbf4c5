"""Write synthetic volumes from a trained model."""

import argparse
from dataclasses import fields

from unet3d.cli.arguments import (
    add_kind_flags,
    add_model_arguments,
    at_most,
    kind_flags,
    not_negative,
    positive,
    require_model,
    require_present,
    user_path,
)
from unet3d.runtime.console import say
from unet3d.runtime.limits import MOST_SAMPLES
from unet3d.runtime.ownership import require_writable
from unet3d.runtime.placement import Placement


def _named_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if name in ("mask", "scan", "region", "source"):
        raise argparse.ArgumentTypeError(f"{name} has a flag of its own. Use --{name}s")
    return name, value


def _extension(text: str) -> tuple[str, float]:
    side, equals, length = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not SIDE=MM, as in inferior=24")
    return side.lower(), not_negative(length.removesuffix("mm"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=user_path, metavar="RUN", help="a run folder, or the model folder inside one")
    add("--out", type=user_path, required=True, metavar="DIR", help="where to write them")
    add(
        "--count",
        type=at_most(MOST_SAMPLES),
        help="how many (default: 4), or for each input file (1)",
    )
    add("--format", default="plain", help="plain (default), nnunet, dicom, or a writer's YAML file")
    add("--overwrite", action="store_true", help="sample again what is already in --out")
    add_model_arguments(parser)
    add("--sampler", choices=("ddpm", "ddim", "dpm++", "dpm++sde"), help="default: the model's own")
    add("--autoguidance", type=float, help="1 is none, and faster (default: the model's own)")
    add("--batch-size", type=positive, default=1, help="volumes at a time (default: 1)")
    copies = parser.add_mutually_exclusive_group().add_argument
    copies("--withhold-copies", action="store_true", help="also withhold what cannot be screened")
    copies("--allow-copies", action="store_true", help="write copies too, marked as patient data")
    add("--anonymous", action="store_true", help="give neutral names, and keep their key in RUN")
    add("--drop-implausible", action="store_true", help="write none whose labels are unlike real")
    add("--real", type=user_path, metavar="DIR", help="the model's scans, if they moved")

    add = parser.add_argument_group("conditions (each DIR may be one file)").add_argument
    add("--masks", type=user_path, metavar="DIR", help="label maps to follow, or to keep")
    add("--deform", type=not_negative, default=0.0, metavar="MM", help="deform each mask this much")
    add("--class", dest="category", metavar="NAME", help="the class to generate")
    add(
        "--input",
        type=_named_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="steer an atlas or your own condition, as in left_parotid=30 or age=60",
    )
    add("--sources", type=user_path, metavar="DIR", help="images to translate or to restore")
    add("--uncertainty", action="store_true", help="also write each input's mean and deviation")
    add("--scans", type=user_path, metavar="DIR", help="scans to inpaint or to vary")
    add("--regions", type=user_path, metavar="DIR", help="masks of what may change in the scans")
    add(
        "--extend",
        type=_extension,
        action="append",
        default=[],
        metavar="SIDE=MM",
        help="continue the scans beyond a side, as in inferior=24",
    )
    add("--strength", type=float, default=1.0, help="how far to vary the scans, above 0 up to 1")
    add("--guidance", type=float, help="classifier-free guidance; 1 is none (default: the model's)")
    add_kind_flags(parser, "sample")


def run(options: argparse.Namespace) -> int:
    if Placement.from_environment().world_size == 1:  # Several ranks meet first, to fail together.
        require_model(options.run)
        require_present(options, "real", "masks", "scans", "regions", "sources")
        require_writable(options.out, "--out")
    from unet3d.runtime.watchdog.client import Watchdog

    watchdog = Watchdog(enabled=True, timeout=None)
    with watchdog.watching():
        from unet3d.jobs.bare_export import BareExport
        from unet3d.jobs.sample.setup import SamplingOptions, run_sampling
        from unet3d.jobs.trained_run import TrainedRun, run_folder_of
        from unet3d.pipeline.inputs.prompt import Prompt

        given = {"mask": options.masks, "scan": options.scans, "region": options.regions}
        given = {
            "class": options.category,
            "source": options.sources,
            **given,
            **dict(options.input),
        }
        inputs = {name: value for name, value in given.items() if value is not None}
        asked = Prompt(inputs, options.deform, dict(options.extend), kind_flags(options, "sample"))
        is_bare = options.real and run_folder_of(options.run) is None
        summary = run_sampling(
            (BareExport if is_bare else TrainedRun)(
                options.run,
                options.checkpoint,
                options.real,
                watchdog.heartbeat,
                options.trust_remote_code,
            ),
            asked,
            SamplingOptions(*(getattr(options, each.name) for each in fields(SamplingOptions))),
            watchdog,
        )
    if watchdog.placement.is_main:
        say(summary)
    return 0
