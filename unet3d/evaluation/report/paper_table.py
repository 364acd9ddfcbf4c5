"""The table for a paper, as CSV and as LaTeX."""

import csv
import io
from collections.abc import Iterator
from dataclasses import astuple, replace

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.runtime.console import printable

_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_ARROWS: dict[object, str] = {"low": r" $\downarrow$", "high": r" $\uparrow$"}


def _exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def _rows(found: Measurements) -> Iterator[Metric]:
    """No title begins with a user's text, which a spreadsheet might take for a formula."""
    count, copies = len(found.evaluated.synthetic), found.copies
    yield Metric("Samples and patients", _exactly(count), count, _exactly(found.patients))
    yield from found.standard.metrics.values()
    if found.classifier:
        yield Metric("Classifier's accuracy", found.classifier.accuracy, "low", _exactly(0.5))
    by_chance = _exactly(count * (copies.screen.expected_rate or 0))
    yield Metric("Flagged as possible copies", _exactly(len(copies.flagged)), "low", by_chance)
    yield Metric("Sure copies", _exactly(len(copies.sure)), "low", _exactly(0))
    for name, sides in found.anatomy.by_label().items() if found.anatomy else ():
        own, real = (
            Estimate(**sides[s]["millilitres"] or vars(_exactly(0))) for s in ("synthetic", "real")
        )
        yield Metric(f"Volume of {name} (ml)", own, real.value, real)
    for metric in found.label_fit.judged.values() if found.label_fit else ():
        yield replace(metric, title=f"{metric.title} (%)")


def as_csv(found: Measurements) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["figure", "samples", "low", "high", "real", "real_low", "real_high"])
    for metric in _rows(found):
        assert metric.baseline is not None
        values = (*astuple(metric.estimate), *astuple(metric.baseline))
        writer.writerow([metric.title, *(f"{value:.5g}" for value in values)])
    return text.getvalue()


def _caption(found: Measurements) -> str:
    real, count = found.evaluated.real, found.standard.count
    shape = r"$\times$".join(map(str, real.geometry.shape))
    text = (
        f"{len(found.evaluated.synthetic)} synthetic volumes against {len(real.training)} training "
        f"and {len(real.held_out)} held-out scans of {found.patients} patients, at {shape} voxels, "
        rf"with 95\% intervals. The figures down to MS-SSIM use {count} volumes of each side, and "
        "the last column gives them for real against real scans. For the classifier and the "
        "copies, it gives what chance would."
    )
    if fit := found.label_fit:
        text += (
            f" Dice is that of a segmenter which learnt from {fit.counts['training']} real scans, "
            f"on {fit.counts['synthetic']} samples and {fit.counts['held_out']} other real scans."
        )
    return text


def as_latex(found: Measurements) -> str:
    """Return a table that needs no package."""
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_caption(found)}}}",
        r"\begin{tabular}{lll}",
        r"\hline",
        r"Figure & Samples & Real scans \\",
        r"\hline",
    ]
    for metric in _rows(found):
        title = printable(" ".join(metric.title.split())).translate(_ESCAPES)
        cells = [str(each).replace("-", "$-$") for each in (metric.estimate, metric.baseline)]
        lines.append(" & ".join([title + _ARROWS.get(metric.best, ""), *cells]) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}", ""])
