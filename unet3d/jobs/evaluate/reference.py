"""The real scans that several runs are measured against, and the one grid that all are put on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unet3d.config.data import volume_cache
from unet3d.data.cohort.stored import scan_digest
from unet3d.data.geometry.framing import kept_spacing
from unet3d.data.geometry.grid import on_grid
from unet3d.data.intensity import DEFAULT_SCALE, make_scale
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.preprocess import Preprocessing, frame, place_scan
from unet3d.evaluation.features import real_features
from unet3d.evaluation.metrics.descriptors import Descriptors, describe_all
from unet3d.evaluation.metrics.fidelity import MOST_SCANS
from unet3d.evaluation.scans import Scan, evenly
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.trained_run import TrainedRun
from unet3d.runtime.console import progress_bar
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry

_TOLERANCE = 0.05  # An axis this near to the grid's spacing is not interpolated, which would blur.
_MOST_VOXELS = 2**24


def shared_cases(sides: Sequence[Sequence[CachedCase]]) -> list[list[CachedCase]]:
    """Return each run's cached copies of the same scans, which are matched by their content."""
    known = [{scan_digest(case.digest): case for case in cases} for cases in sides]
    shared = [digest for digest in known[0] if all(digest in own for own in known)]
    return [[own[shared[at]] for at in evenly(len(shared), MOST_SCANS)] for own in known]


def common_grid(grids: Sequence[Geometry], scans_spacing: np.ndarray) -> Geometry:
    """Return the part and the window that all the grids cover, at the scans' own spacing.

    Where that would be vast, the voxels are larger, but never more so than the finest grid's.
    """
    low, high = max(each.window[0] for each in grids), min(each.window[1] for each in grids)
    if low >= high:
        windows = " and ".join(f"{each.window[0]:g} to {each.window[1]:g}" for each in grids)
        raise InputError(f"The runs' data.window share no value: {windows}. Evaluate each alone.")
    spacings = np.array([each.spacing for each in grids])
    sizes = spacings * [each.shape for each in grids]
    excess = max(np.prod(sizes.min(axis=0) / scans_spacing) / _MOST_VOXELS, 1) ** (1 / 3)
    spacing = np.clip(spacings.min(axis=0), scans_spacing, excess * scans_spacing)
    counts = (sizes / kept_spacing(spacings, spacing, _TOLERANCE)).min(axis=0)
    depth, height, width = np.maximum(counts + 0.25, 1).astype(int).tolist()
    return Geometry((depth, height, width), tuple(spacing.tolist()), (low, high), grids[0].modality)


def _settings_for(geometry: Geometry, settings: Preprocessing) -> Preprocessing:
    return replace(
        settings,
        shape=geometry.shape,
        spacing=geometry.spacing,
        spacing_tolerance=_TOLERANCE,
        pooling=(1, 1, 1),
        window=geometry.window,
        intensity=make_scale(DEFAULT_SCALE, geometry.window, geometry.modality),
    )


def moved(sample: Scan, own: Geometry, geometry: Geometry) -> Scan:
    """Put a sample of the grid `own` onto another, as a real scan of that spacing would be."""
    settings = _settings_for(geometry, Preprocessing(geometry.shape, geometry.window))

    def load() -> np.ndarray:
        volume = on_grid(sample.load()[None], own)
        affine, _ = frame(sample.name, volume, None, settings)
        return settings.scale.denormalise(place_scan(volume, affine, settings).voxels)[0]

    return Scan(sample.name, load, sample.group, origin=sample.origin)


def _read_again(run: TrainedRun, cases: Sequence[CachedCase], geometry: Geometry) -> list[Scan]:
    """Return a run's scans from their own files, with the detail that its grid has lost."""
    settings = replace(_settings_for(geometry, run.settings), crop_label=run.survey.crop_label)
    cache, scans = volume_cache(run.config.data), []
    listed = {case.name: case for case in run.survey.listing.cases}
    with progress_bar("Reading the scans at their own spacing", len(cases), "scan") as bar:
        for case in (listed[each.name] for each in cases):
            path = cache.path_for(case, settings)
            cached, _ = cache.find(case, path, settings) or cache.fill(case, path, settings)
            scans.append(Scan.cached(cached, settings.scale, run.cohort.patients.get(case.name)))
            bar.update()
    return scans


@dataclass(frozen=True)
class Reference:
    scans: Sequence[Scan]
    geometry: Geometry
    options: EvaluationOptions
    is_runs_grid: bool  # Whether all runs have this grid themselves.

    @classmethod
    def on_grid_of(
        cls, run: TrainedRun, cases: Sequence[CachedCase], options: EvaluationOptions
    ) -> "Reference":
        scale, patients = run.settings.scale, run.cohort.patients
        scans = [Scan.cached(case, scale, patients.get(case.name)) for case in cases]
        return cls(scans, run.real_scans().geometry, options, True)

    @classmethod
    def across_grids(
        cls, runs: Sequence[TrainedRun], cases: Sequence[CachedCase], options: EvaluationOptions
    ) -> "Reference":
        """`cases` are the first run's."""
        spacing = np.median([runs[0].survey.profiles[case.name].spacing for case in cases], axis=0)
        geometry = common_grid([run.real_scans().geometry for run in runs], spacing)
        return cls(_read_again(runs[0], cases, geometry), geometry, options, False)

    @cached_property
    def described(self) -> Descriptors:
        return describe_all(self.scans, self.geometry, "real")

    @cached_property
    def features(self) -> Descriptors:
        assert self.options.network
        return real_features(self.options.network, self.scans, self.geometry)
