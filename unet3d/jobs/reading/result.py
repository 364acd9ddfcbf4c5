"""Set the readers' answers against a study's key."""

import json
from collections.abc import Sequence
from pathlib import Path

from unet3d.evaluation.reading import KEY, PAGE
from unet3d.evaluation.reading.key import Key
from unet3d.evaluation.reading.panel import read_panel
from unet3d.evaluation.report.reading import reading_report
from unet3d.evaluation.report.report import Report
from unet3d.reports.pages import render_page
from unet3d.runtime.console import say
from unet3d.runtime.outputs import claim_files
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.permissions import note_input


def write_result(study: Path, answers: Sequence[Path]) -> Report:
    note_input(study / KEY, study / PAGE)
    key = Key.read(study / KEY)
    report, ledger = reading_report(read_panel(answers, key), key), Ledger(study, "reading")
    texts = {
        "result.json": json.dumps(report.as_json(), indent=1) + "\n",
        "result.html": render_page("reading", report.title, "reading-result", report=report),
    }
    with claim_files(study, "STUDY", list(texts)):
        for name, text in texts.items():
            path = ledger.spare_name(study / name, replace_own=True)
            ledger.write_text(path, text)
            say(f"Wrote {path}.")
    return report
