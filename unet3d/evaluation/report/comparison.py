"""The report on several runs: their figures, and how far each is from the first run's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from string import ascii_uppercase
from typing import Any

from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import rounded
from unet3d.evaluation.ranking import Ranking, rank
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.figure_files import PaperFigure
from unet3d.evaluation.report.pictures import scan_sheet
from unet3d.evaluation.report.plates import sides_plate
from unet3d.evaluation.report.report import (
    WHAT_NEXT,
    Answer,
    Report,
    Section,
    Table,
    settings_in_words,
)
from unet3d.evaluation.scans import Scan
from unet3d.structs import Geometry

CURVES = {
    "val_error": "Validation error ({unit})",
    "score": "Score of the samples (0 is best)",
    "loss": "Training loss (compare within one target and space)",
}
_SEEDS = (
    "An interval covers the choice of patients and of sampling noise, but not that of the training "
    "seed. To see how much that moves a figure, train a recipe with two seeds."
)
_TERMS = {
    "score": "The score adds the distance from real scans, in texture and coarse anatomy, to any "
    "lack of variety. Variety is how much two samples differ, over how much two patients do.",
    "val_error": "The validation error is what one step of denoising leaves in held-out scans.",
    "kid": "KID is how far the samples lie from real scans, to a pretrained network.",
    "mae": "MAE is the mean error of a voxel. PSNR and SSIM grow with likeness to the true scan.",
}


@dataclass(frozen=True)
class ComparedRun:
    path: str
    config: Mapping[str, Any]  # By dotted key.
    settings: Mapping[str, Any]  # Which weights, and how they were sampled.
    curves: Mapping[str, Sequence[tuple[float, float]]]  # Steps and values, by what was logged.
    metrics: Mapping[str, Metric]
    samples: Sequence[Scan]
    deciding: str  # The key of the figure that says which run is better.


_Runs = Mapping[str, ComparedRun]  # By their letters.


def _as_typed(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _settings(runs: _Runs, shareable: bool) -> Section:
    differing = {}
    for key in dict.fromkeys(key for run in runs.values() for key in run.config):
        values = [run.config.get(key) for run in runs.values()]
        if any(value != values[0] for value in values):
            differing[key] = values
    rows = [[key, *map(_as_typed, values)] for key, values in differing.items()]
    findings = []
    for name, run in runs.items():
        path = "" if shareable else f"{run.path}. "
        findings.append(f"{name}: {path}{settings_in_words(run.settings)}")
    return Section(
        "Settings",
        findings=findings,
        tables=[Table(["Settings that differ", *runs], rows, is_summary=True)],
        record={"settings": [run.settings for run in runs.values()], "differing": differing},
    )


def _figures(runs: _Runs) -> Section:
    first, *_ = runs.values()
    values, differences = [], []
    record: dict[str, dict[str, Any]] = {name: {} for name in runs}
    for key, reference in first.metrics.items():
        if not all(key in run.metrics for run in runs.values()):
            continue
        value_cells, difference_cells = [], []
        for name, run in runs.items():
            metric = run.metrics[key]
            difference = metric.difference_from(reference)
            verdict = metric.verdict_against(reference)
            value_cells.append(rounded(metric.estimate.value))
            difference_cells.append(f"{difference} {verdict or ''}".strip())
            record[name][key] = {
                "title": metric.title,
                "value": metric.estimate.value,
                "difference": asdict(difference),
                "verdict": verdict,
            }
        values.append([reference.title, *value_cells])
        differences.append([reference.title, *difference_cells[1:]])
    header = ["Difference (95% interval)", *(f"{name} - A" for name in list(runs)[1:])]
    terms = " ".join(text for key, text in _TERMS.items() if key in record["A"])
    note = "Better or worse is said where the interval excludes 0. Chance alone may do that to one."
    tables = [Table(["", *runs], values, True, terms), Table(header, differences, True, note)]
    return Section("Figures", tables=tables, record={"runs": record})


def _learning_curves(runs: _Runs, unit: str) -> Section:
    pictures, figures = [], []
    for key, title in CURVES.items():
        curves = {name: run.curves[key] for name, run in runs.items()}
        if any(curves.values()):
            draw = partial(charts.learning_curves, title.format(unit=unit), curves)
            pictures.append(charts.picture("Learning curves", draw))
            figures.append(PaperFigure(key.replace("_", "-"), draw))
    return Section("Learning curves", pictures=pictures, figures=figures)


def _answers(runs: _Runs, ranking: Ranking, shareable: bool) -> list[Answer]:
    question, better = "Which run is better?", ranking.better
    paths = [] if shareable else [f"{name} is the run in {run.path}." for name, run in runs.items()]
    if better:
        first = Answer(question, f"{better} is better", [ranking.text, *paths], "good")
        steps = [
            f"Go on with {better}, and evaluate it alone to see whether it is good enough.",
            "Another training seed may move these figures, so repeat a close result.",
        ]
    else:
        first = Answer(question, "The data cannot tell", [ranking.text, *paths], "unsure")
        steps = ["Compare again with a higher `--count` or more patients, or take the cheaper run."]
        if ranking.all_copy:
            first = Answer(question, "None of them", first.lines, "bad")
            steps = ["Train on more scans, or for fewer steps."]
    reasons = ranking.reasons or ["No other figure differs by more than chance."]
    why = "Why?" if better else "Where do they differ?"
    return [first, Answer(why, "", reasons), Answer(WHAT_NEXT, "", steps)]


def comparison_report(
    compared: Sequence[ComparedRun],
    real: Sequence[Scan],
    geometry: Geometry,
    counts: Mapping[str, int],
    notes: Sequence[str],
    shareable: bool,
) -> Report:
    """Report on several runs, which it calls A, B, C and so on, and after Z by their numbers."""
    names = [*ascii_uppercase, *map(str, range(27, len(compared) + 1))]
    runs = dict(zip(names, compared, strict=False))
    shown = {f"Run {name}": run.samples for name, run in runs.items()} | {"Real scans": real}
    sheets = [
        scan_sheet(caption, scans, geometry, with_names=not shareable)
        for caption, scans in shown.items()
        if scans
    ]
    ranking = rank({name: run.metrics for name, run in runs.items()}, compared[0].deciding)
    code = "better" if ranking.better else "copies" if ranking.all_copy else "undecided"
    conclusion = {"code": code, "better": ranking.better, "text": ranking.text}
    judged = "The runs share {held_out} held-out scans, and each gave {samples} samples."
    samples = Section(
        "Samples",
        findings=[judged.format(**counts), _SEEDS, *notes],
        pictures=sheets,
        record={"geometry": asdict(geometry), "counts": counts, "conclusion": conclusion},
        figures=sides_plate(shown | {"Real scans": ()} if shareable else shown, geometry),
    )
    curves = _learning_curves(runs, geometry.modality.unit)
    sections = [samples, _figures(runs), _settings(runs, shareable), curves]
    if counts["samples"] < FEWEST_PATIENTS:  # So few would not do for a paper.
        sections = [replace(section, figures=()) for section in sections]
    paths = [run.path for run in compared]
    title, answers = f"Comparison of {len(runs)} runs", _answers(runs, ranking, shareable)
    return Report(title, sections, paths, is_shareable=shareable, answers=answers)
