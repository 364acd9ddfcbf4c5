"""Read folders of labelled scans and samples onto the segmenter's voxels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.schema import DataConfig
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.cohort.survey import Survey, survey
from unet3d.data.findings import problems_in
from unet3d.data.formats.records import record_of
from unet3d.data.geometry.grid import spacing_of
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.modality import Units
from unet3d.data.preparation.preprocess import (
    Preprocessing,
    frame,
    place_scan,
    read_checked,
    read_masks,
)
from unet3d.data.vocabulary import IGNORE, find_vocabulary, label_named
from unet3d.evaluation.utility.scans import LabelledScan
from unet3d.runtime.console import progress_bar, say
from unet3d.structs import MASK, Case, Kind

_SURVEYED_SHAPE = (8, 8, 8)  # A survey only checks the scans here.
_USUAL_VOXELS = 2**18


def whole_scans(data: DataConfig) -> Preprocessing:
    """Return the settings that read a scan as `data` declares it, and leave all of it in view."""
    return replace(preprocessing(data), shape=_SURVEYED_SHAPE, spacing=None, crop=None)


def surveyed(folder: Path, data: DataConfig, stored: StoredSplit | None = None) -> Survey:
    found = survey(folder, whole_scans(data), volume_cache(data), stored=stored, partial_masks=True)
    if found.errors and data.on_error == "stop":
        raise problems_in(folder, found.errors)
    for finding in found.left_out:
        say(f"Skipped: {finding}")
    return found


def labelled_cases(found: Survey) -> list[Case]:
    return [case for case in found.listing.cases if case.mask and case.name in found.cached]


@dataclass(frozen=True)
class ScanReader:
    settings: Preprocessing
    spacing: list[float]
    values: Mapping[str, int]  # Of the labels to segment, in the labelled scans' masks.

    @classmethod
    def fitted_to(cls, found: Survey, data: DataConfig, voxel: float | None) -> "ScanReader":
        """`voxel` is the finest side in mm. By default, it suits a CPU."""
        cached, profiles = list(found.cached.values()), found.profiles.values()
        reads = {MASK: Kind.LABEL_MAP}
        labels = find_vocabulary(cached, [], reads, found.listing.labels, data.labels).labels
        if voxel is None:
            volume = np.median([np.prod(each.field_of_view) for each in profiles])
            voxel = round(float(volume / _USUAL_VOXELS) ** (1 / 3), 1)
        spacing = np.maximum(np.median([each.spacing for each in profiles], axis=0), voxel)
        values = {
            name: value for name, value in labels.items() if value and name.casefold() != IGNORE
        }
        return cls(whole_scans(data), spacing.round(3).tolist(), values)

    @property
    def labels(self) -> dict[str, int]:
        """The labels as the segmenter numbers them."""
        return {name: number for number, name in enumerate(self.values, start=1)}

    def renumbered(self, mask: np.ndarray, names: Mapping[str, int]) -> np.ndarray:
        """Labels are matched by name. Where either side has none, they are matched by value."""
        labels = np.zeros(mask.shape, np.uint8)
        for name, value in self.values.items():
            is_named = bool(names) and name != f"label_{value}"
            if (own := label_named(name, names) if is_named else value) is not None:
                labels[mask == own] = self.labels[name]
        return labels

    def _read(self, case: Case, names: Mapping[str, int], patient: str) -> LabelledScan:
        settings = self.settings
        if case.origin.is_sample:  # It is in HU or RU, and a poor one must be read too.
            settings = replace(settings, hu_slope=1, hu_intercept=0, check_hu=False)
            names = names or record_of(case.image).get("labels", {})  # A dataset may renumber.
        stored, scan = read_checked(case, settings)
        scan = Units.of(scan, settings.modality).applied(scan)
        sides = np.multiply(scan.shape, spacing_of(scan.affine)) / self.spacing
        depth, height, width = np.maximum(sides.round(), 1).astype(int).tolist()
        settings = replace(settings, shape=(depth, height, width))
        affine, _ = frame(case.image, scan, None, settings)
        values = settings.scale.denormalise(place_scan(scan, affine, settings).voxels)[0]
        mask, _ = read_masks(case, stored, settings, [])
        assert mask is not None
        labels = resample_labels(mask, affine, settings.shape).voxels[0]
        unknown = labels == ignore if (ignore := label_named(IGNORE, names)) else None
        return LabelledScan(patient, values, self.renumbered(labels, names), unknown)

    def read(
        self, cases: Sequence[Case], names: Mapping[str, int], patients: Mapping[str, str]
    ) -> list[LabelledScan]:
        """`names` are those of the cases' labels, if their folder gives any."""
        scans = []
        with progress_bar("Reading", len(cases), "case") as bar:
            for case in cases:
                scans.append(self._read(case, names, patients.get(case.name, case.name)))
                bar.update()
        return scans

    def read_survey(self, found: Survey, leave_out: Sequence[str] = ()) -> list[LabelledScan]:
        cases = [case for case in labelled_cases(found) if case.name not in leave_out]
        return self.read(cases, found.listing.labels, found.group_names())
