"""The standard figures as a paper needs them: a table as CSV and LaTeX, and their method."""

import csv
import io
from collections.abc import Mapping
from dataclasses import astuple
from importlib.metadata import version

import unet3d
from unet3d.data.findings import show_shape
from unet3d.evaluation.metrics.extractors import HubNetwork
from unet3d.evaluation.metrics.feature_metrics import DRAWS, NEIGHBOURS
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.similarity import halvings
from unet3d.evaluation.privacy.shareable import extractor_name
from unet3d.evaluation.report.metric_table import metric_record, metric_table
from unet3d.evaluation.report.report import Attachment, Section
from unet3d.evaluation.standard_figures import StandardFigures
from unet3d.structs import Geometry


def _as_csv(metrics: Mapping[str, Metric]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["figure", "samples", "low", "high", "real", "real_low", "real_high"])
    for metric in metrics.values():
        assert metric.baseline is not None
        values = (*astuple(metric.estimate), *astuple(metric.baseline))
        writer.writerow([metric.title, *(f"{value:.5g}" for value in values)])
    return text.getvalue()


def _as_latex(metrics: Mapping[str, Metric]) -> str:
    """Return a tabular that needs no package. The titles hold nothing to escape."""
    arrows: dict[object, str] = {"low": r" $\downarrow$", "high": r" $\uparrow$"}
    lines = [
        r"\begin{tabular}{lll}",
        r"\hline",
        r"Figure & Samples (95\% interval) & Real against real \\",
        r"\hline",
    ]
    for metric in metrics.values():
        cells = [str(each).replace("-", "$-$") for each in (metric.estimate, metric.baseline)]
        lines.append(" & ".join([metric.title + arrows.get(metric.best, ""), *cells]) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def _method(figures: StandardFigures, geometry: Geometry, shareable: bool) -> str:
    count, network, (low, high) = figures.count, figures.network, geometry.window
    sentences = [
        f"We compared {count} samples with one scan of each of {count} patients, at "
        f"{show_shape(geometry.shape)} voxels within {low:g} to {high:g} {geometry.modality.unit}."
    ]
    packages = ["torch", "numpy", "scipy"]
    if network is not None:
        name = extractor_name(network.name) if shareable else network.name
        packages.append("transformers" if isinstance(network, HubNetwork) else "monai")
        sentences += [
            f"Features came from {name}. {network.method}",
            f"FD-{network.family} is the Fréchet distance between these features, and does not "
            "compare with an Inception FID.",
            "KID used the cubic kernel, averaged over the views, and paired no slices of one "
            "volume. Precision, recall, density and coverage used each volume's mean features, "
            f"with {NEIGHBOURS} neighbours.",
            f"Each is the mean of {DRAWS} random draws, which compared {count // 2} patients with "
            f"{count // 2} samples, and with the other {count // 2} patients. An interval holds "
            "95% of the draws.",
        ]
    scales = len(halvings(geometry.shape)) + 1
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    sentences += [
        f"MS-SSIM is the mean over {count // 2} separate pairs, with a bootstrap interval. It used "
        f"{scales} of the 5 usual scales, with their weights scaled to a sum of 1, and halved an "
        "axis only while that could still hold the Gaussian window of 11 voxels.",
        f"The software was unet3d {unet3d.__version__}, with {versions}.",
    ]
    return " ".join(sentences)


def standard_section(figures: StandardFigures, geometry: Geometry, shareable: bool) -> Section:
    metrics, network = figures.metrics, figures.network
    method = _method(figures, geometry, shareable) if metrics else ""
    record = {
        "count": figures.count,
        "extractor": network and (extractor_name(network.name) if shareable else network.name),
        "figures": metric_record(metrics),
        "method": method,
        "missing": figures.missing,
    }
    attachments = [
        Attachment("CSV", ".csv", _as_csv(metrics)),
        Attachment("LaTeX", ".tex", _as_latex(metrics)),
    ]
    return Section(
        "Figures for a paper",
        findings=[figures.missing],
        text=method,
        tables=[metric_table("Standard figures", metrics)],
        record={"standard": record},
        attachments=attachments if metrics else [],
    )
