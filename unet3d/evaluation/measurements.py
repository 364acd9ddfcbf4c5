"""Measure a set of samples against real scans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

from unet3d.evaluation.history import History
from unet3d.evaluation.metrics.anatomy import (
    FEWEST_MASKS,
    AnatomyCheck,
    AnatomyReport,
    mean_by_label,
    measure_cases,
)
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS, TwoSampleTest, two_sample_test
from unet3d.evaluation.metrics.denoising import Denoising
from unet3d.evaluation.metrics.descriptors import (
    Descriptors,
    describe_all,
    tissue_classes,
    with_mean_texture,
)
from unet3d.evaluation.metrics.difference import differences, plain_aspects
from unet3d.evaluation.metrics.fidelity import (
    FEWEST_SCANS,
    MOST_SCANS,
    fidelity,
    missing_tissues,
)
from unet3d.evaluation.metrics.label_fit import LabelFit
from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.metrics.reconstruction import Reconstruction
from unet3d.evaluation.metrics.score import scores, variety_metric
from unet3d.evaluation.metrics.statistics import Estimate, column_means, rounded
from unet3d.evaluation.privacy.memorisation import MemorisationCheck, Screening
from unet3d.evaluation.privacy.sending import FolderFile, objections
from unet3d.evaluation.scans import RealScans, Scan, evenly, one_a_patient
from unet3d.evaluation.standard_figures import StandardFigures
from unet3d.evaluation.verdicts import (
    Verdict,
    generalisation_gap,
    training_verdicts,
    window_verdicts,
    with_advice,
)


@dataclass(frozen=True)
class EvaluationSet:
    """The scans and samples to evaluate, with whatever is known of the model that made them."""

    source: str  # Where the samples come from, in words.
    real: RealScans
    synthetic: Sequence[Scan]
    screen: MemorisationCheck
    files: Sequence[FolderFile] | None = None  # All in the samples' folder, if they have one.
    denoising: Denoising | None = None
    synthetic_labels: Mapping[str, int] | None = None  # If numbered unlike the real ones.
    reconstruction: Reconstruction | None = None
    follows_inputs: bool = False  # Each sample was made for a mask or from a scan.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Which weights, and how sampled.
    history: History = field(default_factory=lambda: History([]))
    earlier_steps: Sequence[int] = ()  # Of the checkpoints that the run keeps from before this one.

    @property
    def real_scans(self) -> list[Scan]:
        return [*self.real.training, *self.real.held_out]

    @property
    def sample_labels(self) -> Mapping[str, int]:
        return self.synthetic_labels or self.real.labels


@dataclass(frozen=True)
class Measurements:
    """All that was measured on a set of samples. Too few leave the last four fields empty."""

    evaluated: EvaluationSet
    described: dict[str, Descriptors]  # "real" and "synthetic"
    copies: Screening
    by_label: dict[str, dict[str, Estimate]]  # Mean values, by label and side.
    classifier: TwoSampleTest | None
    anatomy: AnatomyReport | None
    standard: StandardFigures
    label_fit: LabelFit | None
    differences: list[str] = field(default_factory=list)  # Where they are unlike real scans.
    fidelity: dict[str, Metric] = field(default_factory=dict)
    diversity: dict[str, Metric] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return self.evaluated.real.geometry.modality.unit

    @property
    def patients(self) -> int:
        return len(one_a_patient(self.evaluated.real_scans))

    @property
    def has_enough(self) -> bool:
        """Whether there are so many patients and samples that passing a test means something."""
        return min(self.patients, len(self.evaluated.synthetic)) >= FEWEST_PATIENTS

    @property
    def missing_tissues(self) -> list[str]:
        """Name each tissue class that the samples lack, with both sides' shares."""
        shares = self.tissue_shares()
        is_missing = missing_tissues(self.described["real"], self.described["synthetic"])
        return [
            f"{name} ({rounded(shares['synthetic'][name].value)}% of their voxels, against "
            f"{rounded(real.value)}%)"
            for name, real in compress(shares["real"].items(), is_missing)
        ]

    @property
    def beyond_baseline(self) -> int:
        """How many fidelity metrics are worse than real scans are among themselves."""
        return sum(metric.beyond_baseline for metric in self.fidelity.values())

    @property
    def lacks_variety(self) -> bool:
        """Samples that follow inputs owe their variety to those, and are not judged by it."""
        is_low = bool(self.diversity) and self.diversity["variety"].beyond_baseline
        return is_low and not self.evaluated.follows_inputs

    @property
    def has_hint(self) -> bool:
        """Whether the classifier sees a difference that the stricter test does not confirm."""
        return bool(self.classifier and self.classifier.tells_apart and not self.differences)

    @cached_property
    def held_back(self) -> dict[str, str]:
        """Why each file of the samples' folder must not be sent, if it must not."""
        reasons = objections(self.evaluated.files or (), self.evaluated.synthetic, self.copies)
        return {name: reason for name, reason in reasons.items() if reason}

    def tissue_shares(self) -> dict[str, dict[str, Estimate]]:
        """Return the percentage of voxels in each tissue class, by side."""
        geometry = self.evaluated.real.geometry
        names, _ = tissue_classes(geometry.window, geometry.modality)
        return {
            side: dict(zip(names, column_means(100 * each["tissues"]), strict=True))
            for side, each in self.described.items()
        }

    def verdicts(self) -> list[Verdict]:
        evaluated, found = self.evaluated, list[Verdict]()
        if evaluated.denoising is not None:
            histogram = self.described["real"]["histogram"].mean(axis=0)
            found += window_verdicts(histogram, evaluated.real.geometry.window, self.unit)
            found += training_verdicts(
                evaluated.denoising.curves,
                generalisation_gap(evaluated.denoising.by_scan),
                self.beyond_baseline,
                bool(self.missing_tissues),
                evaluated.earlier_steps,
            )
        if self.copies.has_copies:
            text = "Memorising: samples are nearer to a known patient than chance explains."
            found.append(Verdict("memorising", f"{text} Treat them as patient data."))
        if self.lacks_variety:
            text = "Little variety: the samples are more alike than real scans are."
            found.append(Verdict("little-variety", text))
        return with_advice(found, evaluated.history.verdict())


def _anatomy(evaluated: EvaluationSet, real: Sequence[Scan]) -> AnatomyReport | None:
    own = evaluated.sample_labels
    shared = {name: value for name, value in evaluated.real.labels.items() if value and name in own}
    if not shared:
        return None
    samples = measure_cases(evaluated.synthetic, own, len(evaluated.synthetic))
    usual = [*measure_cases(real, shared).values()] if samples else []
    return AnatomyReport(AnatomyCheck(usual), samples) if len(usual) >= FEWEST_MASKS else None


def _differences(found: Measurements, patients: Sequence[str]) -> list[str]:
    """One scan of each patient is used, since only those could be shuffled freely."""
    chosen = list({patient: at for at, patient in enumerate(patients)}.values())
    real = {key: rows[chosen] for key, rows in found.described["real"].items()}
    tests = [(plain_aspects(real, found.described["synthetic"]), len(chosen))]
    if found.standard.aspects:
        tests.append((found.standard.aspects, found.standard.count))
    return differences(tests)


def measure(
    evaluated: EvaluationSet, standard: StandardFigures, fit: LabelFit | None = None
) -> Measurements:
    geometry, synthetic = evaluated.real.geometry, evaluated.synthetic
    real, described = evaluated.real_scans, {}
    for side, scans in {"real": real, "synthetic": synthetic}.items():
        chosen = [scans[index] for index in evenly(len(scans), MOST_SCANS)]
        described[side] = describe_all(chosen, geometry, side)
    patients = [real[at].patient for at in evenly(len(real), MOST_SCANS)]
    textures = described["real"]["texture"], described["synthetic"]["texture"]
    classifier = two_sample_test(*textures, patients)

    copies = Screening.of(evaluated.screen, synthetic)

    generated = mean_by_label(synthetic, evaluated.sample_labels)
    usual = mean_by_label(real, evaluated.real.labels if generated else {})
    by_label = {n: {"real": usual[n], "synthetic": generated[n]} for n in usual if n in generated}
    anatomy = _anatomy(evaluated, real)
    found = Measurements(evaluated, described, copies, by_label, classifier, anatomy, standard, fit)
    if found.has_enough:
        found.differences.extend(_differences(found, patients))
    if min(len(real), len(synthetic)) >= FEWEST_SCANS:
        first, second = described["real"], described["synthetic"]
        found.fidelity.update(fidelity(first, second, geometry.window, geometry.modality.unit))
        found.diversity["variety"] = variety_metric(first["layout"], second["layout"])
        found.scores.update(scores(with_mean_texture(first), with_mean_texture(second)))
    return found
