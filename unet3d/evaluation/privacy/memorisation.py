"""Flag a sample that is nearer to one known patient than unseen patients ever come."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from scipy import stats

from unet3d.evaluation.privacy.calibration import (
    FORMAT_VERSION,
    Calibration,
    read_ratios,
    store_ratios,
)
from unet3d.evaluation.privacy.gallery import Gallery, Neighbour
from unet3d.evaluation.scans import RealScans, Scan, evenly
from unet3d.evaluation.stored import Arrays, remembered
from unet3d.runtime.console import OnProgress, no_progress, progress_bar
from unet3d.structs import Geometry

_MOST_CALIBRATING, _FEWEST_PATIENTS = 100, 3
_SURPRISE = 0.01
MOST_COPIES, _MOST_SURE_COPIES = 0.25, 0.1  # Shares of its samples, beyond which a model copies.


@dataclass(frozen=True)
class Match:
    """A sample and its nearest patient. A cascade's sample is also judged on its base's grid."""

    name: str
    nearest: str
    correlation: float
    ratio: float
    flagged: bool
    is_sure: bool
    flagged_at_the_base: bool | None = None


def _digest(scans: Sequence[Scan], geometry: Geometry) -> str:
    digest = hashlib.sha256(repr((tuple(geometry.shape), [s.patient for s in scans])).encode())
    for scan in scans:
        digest.update(scan.load().round().astype("<i4").tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class MemorisationCheck:
    """Screens samples against every patient in `real`, trained on or held out."""

    real: RealScans
    galleries: Sequence[Gallery]  # On the samples' grid, and then on that of a cascade's base.
    calibrations: Sequence[Calibration]  # One for each gallery.
    # For a model that follows masks: samples for held-out patients' masks, each named as its scan.
    draw_controls: Callable[[], Sequence[Scan]] = tuple

    @classmethod
    def of(
        cls,
        real: RealScans,
        base: Geometry | None = None,
        run: Path | None = None,
        on_scan: OnProgress = no_progress,
        show: bool = True,
        margin: float = 1.0,
    ) -> "MemorisationCheck":
        """The calibration is stored for the next time: in `run`, or else in the scans' cache."""
        scans = sorted((*real.training, *real.held_out), key=lambda scan: scan.name)
        has_enough = len({scan.patient for scan in scans}) >= _FEWEST_PATIENTS
        unseen = [scans[at] for at in evenly(len(scans), _MOST_CALIBRATING if has_enough else 0)]
        stored, ratios, galleries = read_ratios(run) if run else {}, {}, []
        for geometry in filter(None, (real.geometry, base)):
            galleries.append(gallery := Gallery(scans, real.further, geometry, on_scan))
            key = _digest(scans, geometry)
            calibrate = partial(_calibrate, gallery, unseen, on_scan, show)
            whole_key = FORMAT_VERSION, key, geometry, len(real.further)
            ratios[key] = stored.get(key) or (
                remembered(() if run else scans, whole_key, calibrate)["ratios"].tolist()
            )
        if run and not ratios.keys() <= stored.keys():
            store_ratios(run, ratios)
        return cls(real, galleries, [Calibration.of(each, margin) for each in ratios.values()])

    @property
    def calibration(self) -> Calibration:
        return self.calibrations[0]

    @property
    def _ranks(self) -> tuple[int, int]:
        """How many of the gaps between the unseen ratios lie below a threshold, and above."""
        below = sum(each.rank for each in self.calibrations)
        return below, max(len(self.calibration.unseen) + 1 - below, 1)

    @property
    def expected_rate(self) -> float | None:
        """The share of unseen patients that are flagged, on average over cohorts of this size."""
        return self._ranks[0] / sum(self._ranks) if self.calibration.unseen else None

    def most_by_chance(self, count: int) -> int:
        """Return how many of `count` unseen patients may be flagged, in all but 1% of evaluations.

        It allows for the threshold's own uncertainty, which is large for a small cohort.
        """
        if not self.calibration.unseen:
            return 0
        return int(stats.betabinom.ppf(1 - _SURPRISE, count, *self._ranks))

    @cached_property
    def _allowing_for_masks(self) -> list[Calibration]:
        controls, calibrations = self.draw_controls(), []
        for gallery, calibration in zip(self.galleries, self.calibrations, strict=True):
            found = [(each.name, gallery.nearest(each)) for each in controls]
            by_design = [near.ratio for name, near in found if near and near.scan.name == name]
            calibrations.append(replace(calibration, by_design=by_design))
        return calibrations

    def match(self, scan: Scan) -> Match:
        """If the sample was made for a held-out patient, `scan.group` leaves that one out."""
        found = [gallery.nearest(scan) or Neighbour(scan, 1, 1) for gallery in self.galleries]
        levels = list(zip(found, self.calibrations, strict=True))
        if any(near.ratio < each.threshold for near, each in levels):  # Controls take time to draw.
            levels = list(zip(found, self._allowing_for_masks, strict=True))
        flags = [near.ratio < each.threshold for near, each in levels]
        is_sure = any(near.ratio < each.sure for near, each in levels)
        near = found[flags.index(True) if any(flags) else 0]
        at_the_base = flags[1] if len(flags) > 1 else None
        figures = (1 - near.distance, near.ratio, any(flags), is_sure, at_the_base)
        return Match(scan.name, near.scan.name, *figures)


def _calibrate(gallery: Gallery, scans: Sequence[Scan], on_scan: OnProgress, show: bool) -> Arrays:
    """A real scan, matched against the other patients, stands for an unseen one."""
    ratios = []
    with progress_bar("Calibrating the screen", len(scans), "scan", show) as bar:
        for scan in scans:
            on_scan()
            if near := gallery.nearest(replace(scan, group=scan.patient), only_real=True):
                ratios.append(near.ratio)
            bar.update()
    return {"ratios": np.array(ratios)}


@dataclass(frozen=True)
class Screening:
    """What a screen found in a set of samples."""

    screen: MemorisationCheck
    matches: Sequence[Match]

    @classmethod
    def of(cls, screen: MemorisationCheck, samples: Sequence[Scan]) -> "Screening":
        """The sample that is most like a copy comes first."""
        matches = []
        with progress_bar("Screening for copies", len(samples), "scan") as bar:
            for scan in samples:
                matches.append(screen.match(scan))
                bar.update()
        return cls(screen, sorted(matches, key=lambda m: (not m.is_sure, not m.flagged, m.ratio)))

    @property
    def flagged(self) -> list[Match]:
        return [match for match in self.matches if match.flagged]

    @property
    def sure(self) -> list[Match]:
        return [match for match in self.matches if match.is_sure]

    @property
    def is_beyond_chance(self) -> bool:
        return len(self.flagged) > self.screen.most_by_chance(len(self.matches))

    @property
    def has_copies(self) -> bool:
        """Whether this set of samples holds a patient."""
        return bool(self.sure) or self.is_beyond_chance

    def copies_over(self, sure_share: float, flagged_share: float) -> bool:
        count = len(self.matches)
        has_many_flags = self.is_beyond_chance and len(self.flagged) > flagged_share * count
        return has_many_flags or len(self.sure) > sure_share * count

    @property
    def model_copies(self) -> bool:
        """Whether copies are so common that all that the model draws counts as patient data."""
        return self.copies_over(_MOST_SURE_COPIES, MOST_COPIES)
