"""Make a page on which readers try to tell samples from real scans, or work out its result."""

import argparse
import json
import secrets

from unet3d.cli.arguments import at_most, require_model, require_present, require_window, user_path
from unet3d.evaluation.reading import KEY, PAGE
from unet3d.runtime.console import printable
from unet3d.runtime.errors import InputError
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.ownership import Ledger, is_taken, require_writable

_FOR_MAKING = ("real", "synthetic", "out", "count", "run", "window", "modality", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to make a study").add_argument
    add("--real", type=user_path, metavar="DIR", help="scans that the model was not trained on")
    add("--synthetic", type=user_path, metavar="DIR", help="samples")
    add("--out", type=user_path, metavar="DIR", help=f"gets {PAGE} and {KEY}")
    add("--count", type=at_most(400), help="volumes in all, half of them real (default: up to 40)")
    add("--run", type=user_path, metavar="RUN", help="frame the real scans as this model's were")
    add("--window", type=int, nargs=2, metavar=("LOW", "HIGH"), help="without --run (CT: ±1000)")
    add("--modality", choices=("ct", "mr", "pet"), help="without --run (default: ct)")
    add("--seed", type=int, help="of the choice and order of cases (default: a random one)")
    add("--trust-remote-code", action="store_true", help="run the model's code from outside unet3d")
    add = parser.add_argument_group("for its result").add_argument
    add("study", type=user_path, nargs="?", metavar="STUDY", help=f"the folder with {KEY}")
    add("--answers", type=user_path, nargs="+", metavar="CSV", help="the readers' downloads")
    add("--json", action="store_true", help="print one JSON object")


def _make_study(options: argparse.Namespace) -> None:
    if not (options.real and options.synthetic and options.out):
        raise InputError(
            "Give --real, --synthetic and --out to make a study, or its folder and --answers for "
            "its result."
        )
    if options.count and options.count % 2:
        raise InputError(f"--count is {options.count}. Half are real, so give an even number.")
    if options.run and (options.window or options.modality):
        raise InputError("A run has its own window and modality. Drop --window and --modality.")
    require_window(options.window)
    require_present(options, "real", "synthetic")
    if options.run:
        require_model(options.run)
    require_writable(options.out, "--out")
    with claim_folder(options.out, "--out"):
        _write_study(options)


def _write_study(options: argparse.Namespace) -> None:
    if is_taken(options.out / KEY):
        raise InputError(
            f"--out: {options.out / KEY} exists. Answers are worthless without their key, so it "
            "is never replaced. Choose another place."
        )
    Ledger(options.out, "reading").require(options.out / PAGE, "--out")
    from unet3d.jobs.reading.sides import sides_as_sampled, sides_as_trained
    from unet3d.jobs.reading.study import write_study

    folders = options.real, options.synthetic
    if options.run:
        sides = sides_as_trained(*folders, options.run, options.trust_remote_code)
    else:
        sides = sides_as_sampled(*folders, options.window, options.modality or "ct")
    # With a fixed default, whoever had read one study would know the order of the next.
    seed = secrets.randbits(48) if options.seed is None else options.seed
    write_study(sides, options.count, seed, options.out)


def _give_result(options: argparse.Namespace) -> None:
    if not (options.study and options.answers):
        raise InputError("For a result, give the study's folder, and then --answers FILE.")
    if given := [name for name in _FOR_MAKING if getattr(options, name) is not None]:
        raise InputError(f"--{given[0]} is for making a study. For a result, leave it out.")
    if not (options.study / KEY).is_file():
        raise InputError(f"{options.study} holds no {KEY}. Give the folder of the study.")
    for path in options.answers:
        if not path.is_file():
            raise InputError(f"--answers: {path} is not a file. Give the readers' CSV files.")
    require_writable(options.study, "STUDY")
    from unet3d.jobs.reading.result import write_result

    report = write_result(options.study, options.answers)
    print(json.dumps(report.as_json()) if options.json else printable(str(report)), flush=True)


def run(options: argparse.Namespace) -> int:
    if options.study or options.answers:
        _give_result(options)
    else:
        _make_study(options)
    return 0
