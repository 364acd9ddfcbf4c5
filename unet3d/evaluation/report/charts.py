"""The report's charts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from unet3d.evaluation.history import CURVES, History
from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.denoising import RAW, Denoising
from unet3d.evaluation.metrics.descriptors import HISTOGRAM_BINS, region_size
from unet3d.evaluation.metrics.statistics import column_means
from unet3d.evaluation.report.report import Picture

_MERGED_BINS = 4
_MOST_MARKERS = 20
_PRINTED_DPI = 300
_LEGEND_LETTERS = 80  # As many as fit in a row.


def _axes(title: str, x: str, y: str) -> Axes:
    figure = Figure((6.2, 3.6), dpi=_PRINTED_DPI, layout="constrained")
    return figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _with_legend(axes: Axes) -> Figure:
    """The legend lies outside the axes, where it can cover no curve."""
    axes.spines[["top", "right"]].set_visible(False)
    assert isinstance(axes.figure, Figure)
    labels = axes.get_legend_handles_labels()[1]
    columns = max(_LEGEND_LETTERS // (max(map(len, labels)) + 10), 1)
    axes.figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    return axes.figure


def _on_screen(draw: Callable[[], Figure]) -> Image.Image:
    (figure := draw()).set_dpi(100)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def picture(caption: str, draw: Callable[[], Figure]) -> Picture:
    return Picture(caption, partial(_on_screen, draw), ())


def _mean_with_band(axes: Axes, x: np.ndarray, rows: np.ndarray, label: str, style: str) -> None:
    values, low, high = np.array([(e.value, e.low, e.high) for e in column_means(rows)]).T
    axes.plot(x, values, style, label=label)
    axes.fill_between(x, low, high, alpha=0.2)


def histogram(found: Measurements) -> Figure:
    axes = _axes("Histogram", found.unit, "Share of voxels")
    edges = np.linspace(*found.evaluated.real.geometry.window, HISTOGRAM_BINS // _MERGED_BINS + 1)
    for side, described in found.described.items():
        shares = described["histogram"].reshape(-1, len(edges) - 1, _MERGED_BINS).sum(axis=2)
        _mean_with_band(axes, (edges[1:] + edges[:-1]) / 2, shares, side, "-")
    axes.set(yscale="log", ylim=(1e-5, 1))
    axes.minorticks_off()  # They would take half of the time to draw.
    return _with_legend(axes)


def spectrum(found: Measurements) -> Figure:
    geometry = found.evaluated.real.geometry
    axes = _axes("Noise power spectrum", "Cycles per mm, in-plane", f"dB above 1 {found.unit}²")
    millimetres = region_size(geometry.shape) * np.mean(geometry.spacing[1:])
    for side, described in found.described.items():
        rings = np.arange(1, described["spectrum"].shape[1] + 1)
        _mean_with_band(axes, rings / millimetres, described["spectrum"], side, "o-")
    return _with_legend(axes)


def ratios(found: Measurements) -> Figure:
    axes = _axes("Nearness to a known patient", "Distance ratio (a copy is near 0)", "Scans")
    bins = np.linspace(0, 1, 41).tolist()
    calibration, synthetic = found.copies.screen.calibration, found.copies.matches
    sides = {"unseen real": calibration.unseen, "synthetic": [each.ratio for each in synthetic]}
    for label, values in sides.items():
        axes.hist(np.minimum(values, 1), bins, alpha=0.6, label=label)
    axes.axvline(calibration.threshold, color="black", linestyle="--", label="flagged below this")
    return _with_legend(axes)


def errors(denoising: Denoising, unit: str) -> Figure:
    axes = _axes("Error after one denoising step", "Timestep", f"Root mean square, {unit}")
    for name, curve in denoising.curves.items():
        axes.plot(denoising.timesteps, curve, "x--" if name == RAW else "o-", label=name)
    axes.set_ylim(bottom=0)
    return _with_legend(axes)


def history(found: History) -> Figure:
    axes = _axes("Samples over training", "Step", "")
    titles = ("distance from real (0 is best)", "variety (1 is best)", "share of copies")
    for name, title in zip(CURVES, titles, strict=True):
        if points := [(point["step"], point[name]) for point in found.points if name in point]:
            axes.plot(*zip(*points, strict=True), "o-", label=title)
    axes.axvline(found.best["step"], color="black", linestyle="--", label="best", alpha=0.4)
    axes.set_yscale("symlog", linthresh=1)  # The first distances can be far above the rest.
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_yticks([tick for tick in (0, 0.25, 0.5, 1, 3, 10, 30) if tick < axes.get_ylim()[1]])
    return _with_legend(axes)


def learning_curves(title: str, runs: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    """Plot one line for each run, from its (step, value) points."""
    axes = _axes(title, "Step", "")
    for number, (name, points) in enumerate(runs.items()):
        if points:  # A run has one colour in every chart.
            style = f"C{number}{'o-' if len(points) < _MOST_MARKERS else '-'}"
            axes.plot(*zip(*points, strict=True), style, label=name)
    values = [value for points in runs.values() for _, value in points]
    if min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
    return _with_legend(axes)
