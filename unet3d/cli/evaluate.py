"""Report whether samples look real, vary and copy no patient. Several runs are compared."""

import argparse
import json
from pathlib import Path

from unet3d.cli.arguments import (
    add_model_arguments,
    at_most,
    positive,
    require_model,
    require_present,
    require_window,
    user_path,
)
from unet3d.jobs.evaluate.files import ReportFiles
from unet3d.runtime.console import printable
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import MOST_SAMPLES

_SEGMENTER_STEPS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=user_path, nargs="*", metavar="RUN", help="a run folder, or an exported model")
    add("--synthetic", type=user_path, metavar="DIR", help="samples (default: generate from RUN)")
    add("--real", type=user_path, metavar="DIR", help="the training scans (default: RUN's)")
    add("--held-out", type=user_path, metavar="DIR", help="without a run folder: unseen scans")
    add("--window", type=int, nargs=2, metavar=("LOW", "HIGH"), help="without RUN (CT: ±1000)")
    add("--modality", choices=("ct", "mr", "pet"), help="without RUN (default: ct)")
    add("--count", type=at_most(MOST_SAMPLES), help="samples to make (default: 32, or 4 a pair)")
    add_model_arguments(parser)
    add(
        "--extractor",
        metavar="MODEL",
        help="the network for the standard figures: a name on the hub, a folder, a file of "
        "RadImageNet or MedicalNet weights, or none (default: facebook/dinov2-small)",
    )
    add(
        "--segmenter-steps",
        type=lambda text: 0 if text == "0" else positive(text),
        default=_SEGMENTER_STEPS,
        metavar="N",
        help=f"of the segmenter that checks samples' labels, or 0 (default: {_SEGMENTER_STEPS})",
    )
    add("--out", type=user_path, metavar="DIR", help="gets the report (default: RUN, or here)")
    add("--shareable", action="store_true", help="write a report with no real scan, name or path")
    add("--json", action="store_true", help="print one JSON object")


def _check(options: argparse.Namespace) -> None:
    runs = options.runs
    if not runs and not (options.real and options.synthetic):
        raise InputError("Give a run folder, or both --real DIR and --synthetic DIR.")
    if runs and (options.window or options.modality):
        raise InputError("A run has its own window and modality. Drop --window and --modality.")
    if len(runs) > 1 and (options.synthetic or options.held_out):
        raise InputError(
            "Runs are compared on their own samples and scans. Drop --synthetic and --held-out."
        )
    require_window(options.window)
    for path in runs:
        require_model(path)
    require_present(options, "synthetic", "real", "held_out")


def _default_out(runs: list[Path]) -> Path:
    if len(runs) != 1:
        return Path()
    run = runs[0].absolute().parent if runs[0].absolute().name == "model" else runs[0]
    return run if (run / "split.json").is_file() else Path()


def _require_outside_models(out: Path) -> None:
    for folder in (out.resolve(), *out.resolve().parents):
        if (folder / "model_index.json").is_file():
            raise InputError(
                f"The report shows real scans, and would be handed over with the model in {folder}."
                " Give another --out, or --shareable."
            )


def run(options: argparse.Namespace) -> int:
    _check(options)
    runs, out = options.runs, options.out or _default_out(options.runs)
    stem = "comparison" if len(runs) > 1 else "evaluation"
    if options.shareable:
        stem += "-shareable"
    else:
        _require_outside_models(out)
    files = ReportFiles(out, stem)
    files.require_free()
    from unet3d.jobs.evaluate.compare import compare
    from unet3d.jobs.evaluate.job import EvaluationOptions, evaluate_one

    asked = EvaluationOptions.of(options)
    found = compare(runs, asked) if len(runs) > 1 else evaluate_one(next(iter(runs), None), asked)
    print(json.dumps(found.as_json()) if options.json else printable(str(found)), flush=True)
    files.write(found)
    return 0
