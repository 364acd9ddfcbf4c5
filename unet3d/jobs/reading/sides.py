"""List the real scans and the samples for a study, and frame both as the model saw its scans."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config, with_modality
from unet3d.data.cohort.stored import scan_digest
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.framing import Box, box_around
from unet3d.data.geometry.grid import centred_affine, spacing_of, to_ras
from unet3d.data.geometry.resample import coverage
from unet3d.data.layouts.listing import Listing
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.masks import BODY
from unet3d.data.preparation.preprocess import Preprocessing, preprocess
from unet3d.evaluation.reading.common_grid import SAME_SPACING, Framed
from unet3d.jobs.evaluate.folders import samples_in, usable_scans
from unet3d.jobs.evaluate.samples import list_samples
from unet3d.jobs.trained_run import TrainedRun, run_folder_of
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.structs import Case, Geometry, Volume, Window

_LIKE_RESIZED = 0.15  # Other patients' fields of view are only roughly those of the training scans.

Candidate = Callable[[], Framed]  # Only those that are drawn are read.


def _lacks_spacing(scan: Volume, expected: Sequence[float]) -> bool:
    """Other generators often save their samples with an identity affine."""
    is_identity = np.allclose(np.abs(scan.affine), np.eye(4))
    return is_identity and not np.allclose(expected, 1, rtol=SAME_SPACING)


def _framed_scan(case: Case, settings: Preprocessing) -> Framed:
    image = preprocess(case, settings).image
    inside = coverage(read_scan(case, settings.trust), image.affine, image.shape)[0]
    covered = box_around(inside, image.affine, image) or Box.whole(image)
    voxels = settings.scale.denormalise(image.voxels)[0]
    return Framed(case.name, voxels, spacing_of(image.affine), covered)


def _framed_sample(
    case: Case, listing: Listing, settings: Preprocessing, geometry: Geometry
) -> Framed:
    def voxels(chosen: Preprocessing) -> np.ndarray:
        return samples_in(replace(listing, cases=[case]), chosen, geometry)[0].load()

    scan, grid = to_ras(stored := read_scan(case)), centred_affine(geometry.shape, geometry.spacing)
    is_on_grid = _lacks_spacing(stored, geometry.spacing) or np.allclose(scan.affine, grid, 0, 1e-2)
    whole = replace(settings, spacing=None, crop=None)
    if scan.shape == settings.shape and (is_on_grid or settings == whole):
        spacing = geometry.spacing if is_on_grid else spacing_of(scan.affine)
        return Framed(case.name, voxels(whole), spacing, Box.whole(scan))
    unchecked = replace(settings, hu_slope=1, hu_intercept=0, check_hu=False)
    return replace(_framed_scan(case, unchecked), voxels=voxels(settings))


@dataclass(frozen=True)
class Sides:
    real: list[Candidate]  # One for each patient.
    synthetic: list[Candidate]
    geometry: Geometry

    @classmethod
    def of(
        cls,
        patients: Iterable[Sequence[Case]],
        samples: Listing,
        settings: Preprocessing,
        geometry: Geometry,
    ) -> "Sides":
        return cls(
            [partial(_framed_scan, scans[-1], settings) for scans in patients],
            [partial(_framed_sample, case, samples, settings, geometry) for case in samples.cases],
            geometry,
        )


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
    found = usable_scans(real, settings, cache)
    trained = set(map(scan_digest, (run.training_cases or {}).values()))
    unseen = [
        scans
        for scans in found.groups.values()
        if trained.isdisjoint(scan_digest(found.cached[case.name].digest) for case in scans)
    ]
    if not unseen:
        raise InputError(
            f"--real: {path} was trained on every patient in {real}. Give other patients."
        )
    if seen := len(found.groups) - len(unseen):
        say(f"{seen} patients in {real} were trained on, and are left out.")
    samples = _samples(synthetic, settings, cache)
    settings = replace(settings, crop_label=found.crop_label)
    return Sides.of(unseen, samples, settings, pipeline.geometry)


def sides_as_sampled(real: Path, synthetic: Path, window: Window | None, modality: str) -> Sides:
    """The grid is the first sample's.

    The real scans are cropped to it around the body, at its spacing. They are resized whole instead
    if that is evidently how the model saw its own.
    """
    data = with_modality(load_config().data, modality)
    data.window, cache = list(window or data.window), volume_cache(data)
    samples = _samples(synthetic, preprocessing(data), cache)
    first = to_ras(stored := read_scan(samples.cases[0]))
    data.shape, spacing = list(first.shape), spacing_of(first.affine)
    settings = preprocessing(data)
    found = usable_scans(real, settings, cache)
    profiles = found.profiles.values()
    own = np.median([each.spacing for each in profiles], axis=0).tolist()
    resized = np.median([each.field_of_view for each in profiles], axis=0) / first.shape
    if _lacks_spacing(stored, own):
        say("The samples' headers give no spacing, so they get the real scans' field of view.")
        spacing = tuple(resized.tolist())
    has_grid = all(tuple(each.shape) == first.shape for each in profiles)
    keeps_spacing = np.allclose(own, spacing, rtol=SAME_SPACING)
    if has_grid or (np.allclose(resized, spacing, rtol=_LIKE_RESIZED) and not keeps_spacing):
        say("The real scans are taken whole. --run frames them as in training.")
    else:
        say("The real scans are cropped around the body. --run frames them as in training.")
        settings = replace(settings, spacing=spacing, spacing_tolerance=SAME_SPACING, crop=BODY)
    geometry = Geometry(first.shape, spacing, settings.window, settings.modality)
    return Sides.of(found.groups.values(), samples, settings, geometry)
