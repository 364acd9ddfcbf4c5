"""The standard figures of papers: Fréchet distance, KID, precision and the like, and MS-SSIM."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from unet3d.evaluation.features import real_features, sample_features
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.difference import Aspects, network_aspects
from unet3d.evaluation.metrics.extractors import PretrainedNetwork
from unet3d.evaluation.metrics.feature_metrics import feature_figures
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.similarity import ms_ssim
from unet3d.evaluation.metrics.statistics import mean_of
from unet3d.evaluation.scans import Scan, evenly, one_a_patient
from unet3d.runtime.console import progress_bar
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Geometry, Window

_MOST_PATIENTS = 128


@dataclass(frozen=True)
class StandardFigures:
    count: int = 0  # Of patients, and of samples.
    metrics: dict[str, Metric] = field(default_factory=dict)
    network: PretrainedNetwork | None = None
    missing: str = ""  # What could not be computed and why, in sentences.
    aspects: Aspects = field(default_factory=dict)  # The network's, for the test of a difference.


def usable_count(real: Sequence[Scan], synthetic: Sequence[Scan]) -> int:
    """Return how many volumes of each side the figures take: an even number, or 0 if too few."""
    count = min(len(one_a_patient(real)), len(synthetic), _MOST_PATIENTS) // 2 * 2
    return count if count >= FEWEST_PATIENTS else 0


def mean_ms_ssim(real: Sequence[Scan], synthetic: Sequence[Scan], window: Window) -> Metric:
    """Return the mean MS-SSIM of random pairs, which share no volume and so are independent."""
    pairs = numpy_generator("pairs").permutation(len(real)).reshape(-1, 2)
    estimates = []
    with progress_bar("Computing MS-SSIM", 2 * len(pairs), "pair") as bar:
        for scans in (synthetic, real):
            values = []
            for first, second in pairs:
                values.append(ms_ssim(scans[first].load(), scans[second].load(), window))
                bar.update()
            estimates.append(mean_of(values))
    alike, usual = estimates
    return Metric("MS-SSIM between volumes", alike, usual.value, usual, alike.low > usual.high)


def standard_figures(
    real: Sequence[Scan],
    synthetic: Sequence[Scan],
    geometry: Geometry,
    network: PretrainedNetwork | None,
    missing: str = "",
) -> StandardFigures:
    """Compare equally many patients and samples. Without a `network`, `missing` says why."""
    if not (count := usable_count(real, synthetic)):
        return StandardFigures(
            missing=f"The standard figures need {FEWEST_PATIENTS} patients and as many samples."
        )
    patients, samples = (
        [scans[at] for at in evenly(len(scans), count)]
        for scans in (one_a_patient(real), synthetic)
    )
    metrics: dict[str, Metric] = {}
    aspects: Aspects = {}
    if network is not None:
        first = real_features(network, patients, geometry)
        second = sample_features(network, samples, real, geometry)
        metrics = feature_figures(first, second, network.family)
        aspects = network_aspects(first, second)
    metrics["ms_ssim"] = mean_ms_ssim(patients, samples, geometry.window)
    return StandardFigures(count, metrics, network, missing, aspects)
