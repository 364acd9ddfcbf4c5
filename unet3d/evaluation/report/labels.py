"""The sections on labelled samples: whether the labels are plausible, and fit their images."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.label_fit import LEAST_DICE
from unet3d.evaluation.report.metric_table import BEYOND, metric_record
from unet3d.evaluation.report.report import Section, Table


def label_fit_section(found: Measurements) -> Section:
    heading, fit = "Is each organ where its label says?", found.label_fit
    if fit is None:
        return Section(heading, record={"label_fit": None})
    rows = []
    for name, metric in fit.dice.items():
        verdict = BEYOND if metric.beyond_baseline else "within"
        verdict = verdict if name in fit.judged else "not learnt"
        rows.append([name, str(metric.estimate), str(metric.baseline), verdict])
    note = (
        "Dice is the overlap, from 0 to 100%, of a label with what a segmenter finds in the image. "
        f"It learnt from {fit.counts['training']} real scans for {fit.steps} steps, and the "
        f"baseline is its Dice on {fit.counts['held_out']} others. A label is beyond that if it is "
        f"a fifth lower, and not by chance. With a baseline under {LEAST_DICE}, it is not judged."
    )
    header = ["Dice (%)", "Samples (95% interval)", "Baseline: real scans", ""]
    record = {"dice": metric_record(fit.dice), "misplaced": fit.misplaced}
    return Section(
        heading,
        findings=[str(fit)],
        tables=[Table(header, rows, is_summary=True, note=note)],
        record={"label_fit": record | {"steps": fit.steps, "counts": fit.counts}},
    )


def label_values_section(found: Measurements) -> Section:
    rows, record = [], {}
    for name, sides in found.by_label.items():
        real, synthetic = sides["real"], sides["synthetic"]
        rows.append([name, str(real), str(synthetic), f"{synthetic.value - real.value:+.0f}"])
        record[name] = {"real": asdict(real), "synthetic": asdict(synthetic)}
    header = [f"Mean {found.unit} under", "Real", "Samples", "Difference"]
    return Section(
        "Values under the labels",
        tables=[Table(header, rows, is_summary=True)],
        record={f"{found.unit.lower()}_by_label": record},
    )


def _anatomy_cells(summary: Mapping[str, Any]) -> list[str]:
    shares = [summary[key] for key in ("present", "in_one_piece", "on_its_side")]
    volume = f"{summary['millilitres']['value']:.1f}" if summary["millilitres"] else "-"
    return [*("-" if share is None else f"{share:.0%}" for share in shares), volume]


def anatomy_section(found: Measurements) -> Section:
    heading, anatomy = "Anatomy of the labels", found.anatomy
    if anatomy is None:
        return Section(heading, record={"anatomy": None})
    rows = []
    for name, sides in anatomy.by_label().items():
        cells = zip(_anatomy_cells(sides["synthetic"]), _anatomy_cells(sides["real"]), strict=True)
        rows.append([name, *map(" / ".join, cells)])
    return Section(
        heading,
        findings=[str(anatomy)],
        text="A label map is plausible if each label is present, in one piece, on its side of the "
        "body and of a usual volume, wherever nine real cases in ten are. Each cell gives the "
        "samples first, and then the real cases.",
        tables=[
            Table(["Label", "Present", "In one piece", "On its side", "Mean volume (ml)"], rows)
        ],
        record={"anatomy": anatomy.as_json()},
    )
