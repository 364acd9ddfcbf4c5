"""Put the real scans and the samples of a study on one grid, framed alike."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config, with_modality
from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.stored import scan_digest
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.grid import spacing_of, to_ras
from unet3d.data.layouts.listing import Listing
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.masks import BODY
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.evaluation.scans import RealScans, Scan, one_a_patient
from unet3d.jobs.evaluate.folders import cohort_in, samples_in, usable_scans
from unet3d.jobs.evaluate.samples import list_samples
from unet3d.jobs.trained_run import TrainedRun, run_folder_of
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry, Window

_SAME_SPACING = 0.05
_LIKE_RESIZED = 0.15  # Other patients' fields of view are only roughly those of the training scans.


@dataclass(frozen=True)
class Sides:
    real: list[Scan]  # One for each patient.
    synthetic: list[Scan]
    geometry: Geometry

    @classmethod
    def of(
        cls, cohort: Cohort, listing: Listing, settings: Preprocessing, geometry: Geometry
    ) -> "Sides":
        real = one_a_patient(RealScans.of(cohort, settings).training)
        return cls(real, samples_in(listing, settings, geometry), geometry)


def _samples(folder: Path, settings: Preprocessing, cache: Cache) -> Listing:
    listing = list_samples(folder, settings, cache)
    if not any(case.origin.is_sample for case in listing.cases):
        say(f"No scan in {folder} is marked as a sample of unet3d. All are taken to be synthetic.")
    return listing


def sides_as_trained(real: Path, synthetic: Path, path: Path, trust_remote_code: bool) -> Sides:
    """The real scans are prepared as the model's training scans were."""
    run = TrainedRun(path, trust_remote_code=trust_remote_code)
    pipeline = run.pipeline()
    # Only the scan itself is shown, so the real ones need no other channel.
    settings = replace(pipeline.preprocessing, channels=())
    cache = volume_cache((run.config if run_folder_of(path) else load_config()).data)
    cohort = cohort_in(real, None, settings, cache)
    trained = set(map(scan_digest, (run.training_cases or {}).values()))
    unseen = [case for case in cohort.training if scan_digest(case.digest) not in trained]
    if not unseen:
        raise InputError(
            f"--real: {path} was trained on every scan in {real}. Give other patients."
        )
    if seen := len(cohort.training) - len(unseen):
        say(f"{seen} scans in {real} were trained on, and are left out.")
    listing = _samples(synthetic, settings, cache)
    return Sides.of(replace(cohort, training=unseen), listing, settings, pipeline.geometry)


def sides_as_sampled(real: Path, synthetic: Path, window: Window | None, modality: str) -> Sides:
    """The grid is the first sample's.

    The real scans are cropped to it around the body, at its spacing. They are resized whole instead
    if that is evidently how the model saw its own.
    """
    data = with_modality(load_config().data, modality)
    data.window, cache = list(window or data.window), volume_cache(data)
    listing = _samples(synthetic, preprocessing(data), cache)
    first = to_ras(read_scan(listing.cases[0]))
    data.shape, spacing = list(first.shape), spacing_of(first.affine)
    settings = preprocessing(data)
    profiles = usable_scans(real, settings, cache).profiles.values()
    own = np.median([each.spacing for each in profiles], axis=0)
    resized = np.median([each.field_of_view for each in profiles], axis=0) / first.shape
    has_grid = all(tuple(each.shape) == first.shape for each in profiles)
    keeps_spacing = np.allclose(own, spacing, rtol=_SAME_SPACING)
    if has_grid or (np.allclose(resized, spacing, rtol=_LIKE_RESIZED) and not keeps_spacing):
        say("The real scans are shown whole. --run frames them as in training.")
    else:
        say("The real scans are cropped around the body. --run frames them as in training.")
        settings = replace(settings, spacing=spacing, spacing_tolerance=_SAME_SPACING, crop=BODY)
    geometry = Geometry(first.shape, spacing, settings.window, settings.modality)
    return Sides.of(cohort_in(real, None, settings, cache), listing, settings, geometry)
