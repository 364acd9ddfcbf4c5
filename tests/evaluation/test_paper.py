"""The figures and the table for a paper, and the files that hold them."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tests.evaluation.test_anatomy import LABELS, SPACING, label_map
from tests.evaluation.test_conclusion import GEOMETRY, RowMeans, measured
from unet3d.evaluation.metrics.anatomy import AnatomyCheck, AnatomyReport, structures_in
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.figure_files import PATIENT_MARK, PaperFigure
from unet3d.evaluation.report.paper import paper_section
from unet3d.evaluation.report.plates import sides_plate
from unet3d.evaluation.report.report import Attachment, Report, Section
from unet3d.evaluation.report.samples import sample_report
from unet3d.evaluation.scans import Scan
from unet3d.jobs.evaluate.files import ReportFiles
from unet3d.origin import Origin
from unet3d.structs import Geometry


@pytest.fixture(scope="module")
def found(phantoms):
    """One of the samples is a copy."""
    return measured(phantoms[:8], phantoms[[0, *range(20, 28)]], RowMeans())


def test_the_tables_hold_every_figure_and_keep_a_labels_name_as_text(found):
    labels = {r"=a_b & \c%" if name == "gland" else name: value for name, value in LABELS.items()}
    cases = [structures_in(label_map(), labels, SPACING)] * 4
    anatomy = AnatomyReport(AnatomyCheck(cases), {"one": cases[0]})
    section = paper_section(replace(found, anatomy=anatomy), shareable=False)
    as_csv, as_latex = (each.text for each in section.attachments)
    rows = {row["figure"]: row for row in csv.DictReader(io.StringIO(as_csv))}
    distance = found.standard.metrics["fd_axial"]
    assert float(rows["FD-Rows, axial"]["samples"]) == pytest.approx(distance.estimate.value, 1e-4)
    assert float(rows["FD-Rows, axial"]["real_high"]) == pytest.approx(distance.baseline.high, 1e-4)
    for line in (
        rf"FD-Rows, axial $\downarrow$ & {distance.estimate} & {distance.baseline} \\",
        rf"Classifier's accuracy $\downarrow$ & {found.classifier.accuracy} & 0.5 \\",
        r"Sure copies $\downarrow$ & 1 & 0 \\",
        r"Samples and patients & 9 & 8 \\",
        r"Volume of =a\_b \& \textbackslash{}c\% (ml) & 1.28 & 1.28 \\",
        r"\caption{9 synthetic volumes against 8 training",
    ):
        assert line in as_latex
    for fact in ("8 samples", "-1000 to 1000 HU", "3 of the 5 usual scales", "torch 2."):
        assert fact in section.text


def test_no_legend_covers_a_curve(found):
    runs = {letter: [(1, 1.0), (2, 0.5)] for letter in "ABCDEFGHIJKLMNOP"}
    for figure in (charts.ratios(found), charts.learning_curves("Loss", runs)):
        FigureCanvasAgg(figure).draw()
        (legend,), (axes,) = figure.legends, figure.axes
        box = legend.get_window_extent()
        assert not box.overlaps(axes.get_tightbbox())
        assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_both_sides_have_one_window_and_the_scale_bar_is_true():
    volume = np.full((10, 40, 40), -1000)
    volume[:, 10:30, 10:30] = 100  # 100 mm wide, and halfway through the window.
    brighter = np.where(volume > 0, 300, volume)
    sides = {"Real": [Scan.held("a", volume)], "Synthetic": [Scan.held("b", brighter)]}
    (plate,) = sides_plate(sides, Geometry(volume.shape, (8, 5, 5), (-1000, 1000)))
    (axes,) = plate.draw().axes
    row = np.asarray(axes.images[0].get_array())[100]
    real, synthetic = row[:200], row[-200:]
    assert (real.max(), synthetic.max()) == pytest.approx((127.5, 191), abs=0.5)
    assert np.ptp(axes.lines[0].get_xdata()) == pytest.approx((real > 64).sum(), abs=2)
    assert any(text.get_text().strip().startswith("100 mm") for text in axes.texts)


def test_a_figure_of_patients_is_marked_and_never_in_a_shareable_report(found):
    private, public = (sample_report(found, shareable).figures for shareable in (False, True))
    curves = {"histogram", "noise-spectrum", "copies"}
    assert {each.name for each in private} == {"samples", "nearest-pairs", *curves}
    assert {each.name for each in public} == curves
    pairs = next(each for each in private if each.name == "nearest-pairs")
    figure = pairs.draw()
    files = replace(pairs, draw=lambda: figure).files()
    starts = {name: content[:4] for name, content in files.items()}
    stem = "nearest-pairs-PATIENT-DATA"
    assert starts == {f"{stem}.png": b"\x89PNG", f"{stem}.pdf": b"%PDF"}
    assert [text.get_text() for text in figure.texts] == [PATIENT_MARK]
    assert figure.axes[0].texts[0].get_text() == "Copy 0.00"
    synthetic = [replace(each, origin=Origin("synthetic")) for each in found.evaluated.synthetic]
    (plate,) = sides_plate({"Real": [], "Synthetic": synthetic}, GEOMETRY)
    assert all(origin.may_be_shown for origin in plate.shows)


def report_of(text, is_whole=True):
    extras = {
        "attachments": [Attachment("CSV", ".csv", text)],
        "figures": [PaperFigure("curve", lambda: Figure((0.1, 0.1)))],
    }
    return Report("Evaluation", [Section("One", [text], **(extras if is_whole else {}))])


def test_a_report_on_other_samples_keeps_every_file_of_the_last_one(tmp_path, capsys):
    def written():
        files = (path for path in tmp_path.rglob("[!.]*") if path.is_file())
        return {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in files}

    files = ReportFiles(tmp_path, "evaluation")
    files.write(report_of("first"))
    (tmp_path / "figures/evaluation/mine.txt").write_text("mine")
    first = written()
    files.write(report_of("first"))
    assert written() == first
    files.write(report_of("second", is_whole=False))
    assert "is kept as" in capsys.readouterr().err
    now = written()
    assert now.pop("figures/evaluation/mine.txt") == first.pop("figures/evaluation/mine.txt")
    assert b"second" in now.pop("evaluation.html")
    del now["evaluation.json"]
    assert now == {name.replace("evaluation", "evaluation_2"): each for name, each in first.items()}
