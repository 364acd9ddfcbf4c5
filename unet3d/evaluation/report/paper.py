"""The section for a paper: the standard figures, their method, and the table of all figures."""

from importlib.metadata import version

import unet3d
from unet3d.data.findings import show_shape
from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.extractors import HubNetwork
from unet3d.evaluation.metrics.feature_metrics import DRAWS, NEIGHBOURS
from unet3d.evaluation.metrics.similarity import halvings
from unet3d.evaluation.privacy.shareable import extractor_name
from unet3d.evaluation.report.metric_table import metric_record, metric_table
from unet3d.evaluation.report.paper_table import as_csv, as_latex
from unet3d.evaluation.report.report import Attachment, Section
from unet3d.evaluation.standard_figures import StandardFigures
from unet3d.structs import Geometry

_FEATURES = (
    "FD (the Fréchet distance) and KID say how far the samples lie from real scans, to a "
    "pretrained network, and lower is better. Precision and density count samples that lie near "
    "real scans, and recall and coverage count real scans that have samples near them. "
)
_MS_SSIM = "MS-SSIM is how alike two volumes of one side are, up to 1."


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


def paper_section(found: Measurements, shareable: bool) -> Section:
    figures = found.standard
    metrics, network = figures.metrics, figures.network
    method = _method(figures, found.evaluated.real.geometry, shareable) if metrics else ""
    record = {
        "count": figures.count,
        "extractor": network and (extractor_name(network.name) if shareable else network.name),
        "figures": metric_record(metrics),
        "method": method,
        "missing": figures.missing,
    }
    attachments = []
    if metrics:
        attachments.append(Attachment("CSV", ".csv", as_csv(found)))
        attachments.append(Attachment("LaTeX", ".tex", as_latex(found)))
    return Section(
        "Figures for a paper",
        findings=[figures.missing],
        text=method,
        tables=[metric_table("Standard figures", metrics, _FEATURES * bool(network) + _MS_SSIM)],
        record={"standard": record},
        attachments=attachments,
    )
