"""Run an audit, and put its result in words and in JSON."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unet3d.checks.audit.fingerprint import Fingerprint, fingerprint_of, outliers
from unet3d.checks.audit.pairs import misaligned
from unet3d.config.data import intensity_scale, preprocessing, volume_cache
from unet3d.config.keys import as_tree
from unet3d.config.schema import DataConfig
from unet3d.data.cohort.split import assign_sides
from unet3d.data.cohort.survey import Survey, survey
from unet3d.data.findings import by_cause, show_shape
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.preparation.profile import Profile
from unet3d.data.vocabulary import show_labels
from unet3d.data.writers.folds import sides_by_folds
from unet3d.evaluation.scans import evenly
from unet3d.runtime.console import aligned
from unet3d.structs import Finding, Kind, Modality, Volume

FORMAT_VERSION = 1
GridFitter = Callable[[DataConfig, Mapping[str, Profile]], DataConfig]
ScaleFitter = Callable[[DataConfig, np.ndarray], DataConfig]  # From some of the scans' HU.
_SAMPLED_CASES, _SAMPLED_VOXELS = 32, 10_000


class Exhibit(NamedTuple):
    """A volume that a kind of model adds to the page, in HU or RU."""

    title: str
    text: str
    volume: Volume


@dataclass(frozen=True)
class Audit:
    data: DataConfig
    survey: Survey
    findings: list[Finding]
    fingerprint: Fingerprint | None
    sides: dict[str, str]
    exhibits: Sequence[Exhibit] = ()

    @property
    def settings(self) -> Preprocessing:
        return preprocessing(self.data)

    @property
    def unit(self) -> str:
        return Modality(self.data.modality).unit

    @property
    def spacing(self) -> list[float]:
        """The median on the model's grid, where resized scans differ."""
        return np.median([case.spacing for case in self.survey.cached.values()], axis=0).tolist()

    @property
    def trainable_data(self) -> DataConfig:
        """The settings with which training goes on past the cases that have errors."""
        return replace(self.data, on_error="skip") if self.survey.errors else self.data

    @property
    def held_out(self) -> int:
        return list(self.sides.values()).count("validation")

    @property
    def training_patients(self) -> int:
        """A patient's scans are much alike, so together they count as one."""
        groups = self.survey.groups.values()
        count = sum(any(self.sides.get(c.name) == "training" for c in group) for group in groups)
        return max(min(count, self.data.limit or count), 1)

    def summary(self) -> str:
        found = self.survey
        masks = sum(case.mask is not None for group in found.groups.values() for case in group)
        return (
            f"Layout: {found.listing.layout}. Usable cases: {len(found.cached)}, {masks} with a "
            f"mask. Patients: {len(found.groups)}. Errors: {len(found.errors)}. "
            f"Notes: {len(self.findings) - len(found.errors)}."
        )

    def grid(self) -> str:
        data = self.data
        spacing = " x ".join(f"{each:.3g}" for each in data.spacing or ())
        kinds = {name: each.name for name, each in self.settings.modalities.items()}
        named = ", ".join(n if n == kind else f"{n} ({kind})" for n, kind in kinds.items())
        images = f" Images: {named}." if named != "CT" else ""
        return (
            f"{show_shape(data.shape)} voxels, {f'at {spacing} mm' if spacing else 'resized'}, "
            f"window {data.window[0]:g} to {data.window[1]:g} {self.unit}.{images}"
        )

    def __str__(self) -> str:
        lines = [f"{'Error' if each.fatal else 'Note'}: {each}" for each in by_cause(self.findings)]
        if self.fingerprint is not None:
            lines += ["", *aligned(self.fingerprint.rows(self.unit)), ""]
            lines.append(f"Model's view: {self.grid()}")
        if census := self.survey.listing.census:
            lines.append(f"DICOM: {census}.")
        if labels := {name: value for name, value in self.survey.listing.labels.items() if value}:
            lines.append(f"Labels: {show_labels(labels)}.")
        return "\n".join([*lines, self.summary()]).strip("\n")

    def as_json(self) -> dict[str, Any]:
        cases = [
            {
                "name": case.name,
                "image": str(case.image),
                "mask": case.mask and str(case.mask),
                "class": case.metadata.get("class"),
                "patient": case.patient,
                "split": self.sides[case.name],
                **{
                    k: v
                    for k, v in asdict(self.survey.profiles[case.name]).items()
                    if k != "signature"
                },
            }
            for case in self.survey.listing.cases
            if case.name in self.sides
        ]
        return {
            "format_version": FORMAT_VERSION,
            "ok": not self.survey.errors,
            "layout": self.survey.listing.layout,
            "dicom": self.survey.listing.census or None,
            "labels": self.survey.listing.labels,
            "findings": [asdict(finding) for finding in self.findings],
            "fingerprint": self.fingerprint and asdict(self.fingerprint),
            "data": as_tree(self.data),
            "cases": cases,
        }


def _some_values(data: DataConfig, found: Survey) -> np.ndarray:
    """Return some of the cohort's voxels, in HU."""
    cases, step = list(found.cached.values()), max(math.prod(data.shape) // _SAMPLED_VOXELS, 1)
    chosen = [cases[at].load().ravel()[::step] for at in evenly(len(cases), _SAMPLED_CASES)]
    return intensity_scale(data).denormalise(np.concatenate(chosen))


def run_audit(
    data: DataConfig,
    seed: int,
    fitters: Sequence[GridFitter] = (),
    fit_scale: ScaleFitter | None = None,
    reads: Mapping[str, Kind] = {},
    optional: Sequence[str] = (),
) -> Audit:
    """Each fitter replaces some settings of `data` by ones that suit the scans."""

    def survey_with(data: DataConfig) -> Survey:
        return survey(
            Path(data.root or ""),
            preprocessing(data),
            volume_cache(data),
            reads=reads,
            optional=optional,
            include_samples=data.include_samples,
        )

    given, found = data, survey_with(data)
    for fit in fitters if found.profiles else ():
        data = fit(data, found.profiles)
    if fit_scale and found.cached and Modality(data.modality).is_absolute:
        data = fit_scale(data, _some_values(given, found))
    if data != given:
        # Training will find these cached.
        found = survey_with(data)
    noted = [*outliers(found.profiles, Modality(data.modality).unit), *misaligned(found.cached)]
    findings = sorted([*found.findings, *noted], key=lambda each: not each.fatal)
    fingerprint = fingerprint_of(found.profiles) if found.profiles else None
    folds = sides_by_folds(found.root, found.groups, data.validation_fraction, seed)
    sides = assign_sides(found.groups, data.validation_fraction, seed, folds)
    return Audit(data, found, findings, fingerprint, sides)
