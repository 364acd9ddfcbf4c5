"""Report whether samples look real, vary and copy no patient. Several runs are compared."""

import argparse
import json
from pathlib import Path
from typing import Any

from unet3d.cli.arguments import (
    add_model_arguments,
    at_most,
    require_model,
    require_present,
    require_window,
    user_path,
)
from unet3d.runtime.console import printable, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import MOST_SAMPLES
from unet3d.runtime.outputs import claim_files
from unet3d.runtime.ownership import Ledger, is_page_of, require_writable

_MEASURED = ("source", "settings", "counts", "geometry", "extractor")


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


def _keep_other_report(ledger: Ledger, page: Path, record: dict[str, Any]) -> None:
    """One that measured something else moves to a numbered name."""
    last = page.with_suffix(".json")
    if page.exists() and last.exists():
        before, now = json.loads(last.read_bytes()), json.loads(json.dumps(record))
        networks = [each.get("standard", {}).get("extractor") for each in (before, now)]
        loses_figures = networks[0] not in (None, networks[1])
        if loses_figures or any(before.get(key) != now.get(key) for key in _MEASURED):
            kept = ledger.spare_name(page, replace_own=False)
            for old, new in (
                (page, kept),
                (last, ledger.spare_name(kept.with_suffix(".json"), False)),
            ):
                ledger.write_text(new, old.read_text(encoding="utf-8"))
            say(f"The last report measured something else, and is kept as {kept}.")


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
    page, record = out / f"{stem}.html", out / f"{stem}.json"

    def is_marked(path: Path) -> bool:
        is_record = path.read_bytes().startswith(b'{\n "format_version": 1,')
        return is_page_of("evaluate", page) and (path == page or is_record)

    ledger = Ledger(out, "evaluate", is_marked)
    for path in (page, record):
        ledger.require(path, "--out")
    require_writable(out, "--out")
    from unet3d.jobs.evaluate.compare import compare
    from unet3d.jobs.evaluate.job import EvaluationOptions, evaluate_one

    asked = EvaluationOptions.of(options)
    found = compare(runs, asked) if len(runs) > 1 else evaluate_one(next(iter(runs), None), asked)
    figures = found.as_json()
    print(json.dumps(figures) if options.json else printable(str(found)), flush=True)
    html = found.as_html()
    with claim_files(out, "--out", [stem + each for each in (".html", ".json", ".csv", ".tex")]):
        _keep_other_report(ledger, page, figures)
        ledger.write_text(page, html)
        ledger.write_text(record, json.dumps(figures, indent=1) + "\n")
        for attachment in found.attachments:
            path = ledger.spare_name(page.with_suffix(attachment.suffix), replace_own=True)
            ledger.write_text(path, attachment.text)
            say(f"The standard figures as {attachment.title}: {path}")
    say(f"Report: {page}")
    return 0
