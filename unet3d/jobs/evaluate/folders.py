"""Real scans and samples that lie in folders, as an evaluation takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import load_config, with_modality
from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.survey import Survey, survey
from unet3d.data.findings import show_shape
from unet3d.data.formats.records import record_of
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.grid import centred_affine, is_placeholder, to_ras
from unet3d.data.geometry.resample import resample_labels
from unet3d.data.layouts.listing import Listing
from unet3d.data.modality import Units
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.masks import mask_origin
from unet3d.data.preparation.preprocess import Preprocessing, preprocess, read_masks
from unet3d.data.preparation.profile import duplicates
from unet3d.data.vocabulary import name_labels
from unet3d.evaluation.measurements import EvaluationSet
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.jobs.evaluate.contents import folder_contents
from unet3d.jobs.evaluate.samples import follow_inputs, list_samples, recorded_settings
from unet3d.origin import Origin
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.structs import Case, Geometry, Kind, Modality, Vocabulary, Volume, Window

_UNSEEN = "held out: "


def _is_in_units(case: Case, modality: Modality, own_grid: bool) -> bool:
    """Scaling a sample in RU again would hide that it is too dark or too bright."""
    if not case.origin.is_sample:
        return False
    if unit := record_of(case.image).get("unit"):
        return unit == modality.unit
    return own_grid or case.origin.voxels == "synthetic"


def _is_bare_array(case: Case, scan: Volume, settings: Preprocessing, geometry: Geometry) -> bool:
    """Whether another generator saved an array of the model's grid, with no header of its own."""
    if case.origin.is_sample or not is_placeholder(scan.affine):
        return False
    if np.allclose(geometry.spacing, 1, rtol=0.05) and scan.shape != settings.shape:
        return False  # Its header may well be right.
    is_transposed = sorted(scan.shape) == sorted(settings.shape)
    if scan.shape != settings.shape and (is_transposed or settings.spacing):
        raise InputError(
            f"--synthetic: {case.image} has a placeholder for a header, and "
            f"{show_shape(scan.shape[::-1])} voxels where the model's grid has "
            f"{show_shape(settings.shape[::-1])}{', so it may be transposed' * is_transposed}. "
            "Save it with its true spacing and orientation."
        )
    return scan.shape == settings.shape


def _read_sample(
    case: Case, settings: Preprocessing, geometry: Geometry
) -> tuple[np.ndarray, Volume | None]:
    """Return a sample's voxels and labels. Off the grid, it is prepared as a real scan is."""
    scan = to_ras(stored := read_scan(case))
    grid = centred_affine(geometry.shape, geometry.spacing)
    own_grid = np.allclose(scan.affine, grid, atol=1e-2)
    is_bare = _is_bare_array(case, scan, settings, geometry)
    framed = own_grid or is_bare or not (settings.crop or settings.spacing)
    is_in_units = _is_in_units(case, settings.modality, own_grid)
    if framed and scan.voxels.shape[1:] == settings.shape and np.isfinite(scan.voxels).all():
        if not is_in_units:
            scan = Units.of(scan, settings.modality).applied(scan)
        voxels = settings.scale.normalise(scan.voxels.astype(np.float32))
        mask = read_masks(case, stored, settings, [])[0] if case.mask else None
        mask = mask and resample_labels(mask, scan.affine, settings.shape)
        mask = Volume(mask.voxels, grid) if mask and is_bare else mask
    else:
        unchecked = replace(settings, hu_slope=1, hu_intercept=0, check_hu=False)
        prepared = preprocess(case, unchecked, is_in_units)
        voxels, mask = prepared.image.voxels, prepared.mask
    return settings.scale.denormalise(voxels)[0], mask


def samples_in(listing: Listing, settings: Preprocessing, geometry: Geometry) -> list[Scan]:
    def scan(case: Case) -> Scan:
        read = partial(_read_sample, case, settings, geometry)
        if case.mask is None:
            return Scan(case.name, lambda: read()[0], origin=case.origin)
        # A picture shows the scan with its labels' outlines.
        origin = Origin.generated([case.origin], [mask_origin(case)])
        return Scan(case.name, lambda: read()[0], None, lambda: read()[1], origin)

    return list(map(scan, listing.cases))


def usable_scans(
    folder: Path,
    settings: Preprocessing,
    cache: Cache,
    reads: Mapping[str, Kind] = {},
    optional: Sequence[str] = (),
) -> Survey:
    found = survey(folder, settings, cache, reads=reads, optional=optional)
    for finding in found.left_out:
        say(f"Skipped: {finding}")
    if not found.cached:
        raise InputError(f"{folder} holds no usable real scan. See `unet3d audit`.")
    return found


def cohort_in(
    real: Path,
    held_out: Path | None,
    settings: Preprocessing,
    cache: Cache,
    reads: Mapping[str, Kind] = {},
    optional: Sequence[str] = (),
) -> Cohort:
    found = usable_scans(real, settings, cache, reads, optional)
    training, validation, patients = [*found.cached.values()], [], found.group_names()
    if held_out:
        unseen = usable_scans(held_out, settings, cache, reads, optional)
        others = {_UNSEEN + name: each for name, each in unseen.profiles.items()}
        # A held-out scan that is also among the real ones would match itself, and blunt the screen.
        shared = {name for name, first in duplicates(others | found.profiles) if first in others}
        if not (training := [case for case in training if case.name not in shared]):
            raise InputError(f"Every scan of --real is also in --held-out {held_out}. Part them.")
        validation = [replace(case, name=_UNSEEN + name) for name, case in unseen.cached.items()]
        patients |= {_UNSEEN + name: _UNSEEN + each for name, each in unseen.group_names().items()}
    labels = Vocabulary(name_labels(training, found.listing.labels))
    return Cohort(training, validation, vocabulary=labels, patients=patients)


def set_of_folders(
    real: Path, held_out: Path | None, synthetic: Path, window: Window | None, modality: str = "ct"
) -> EvaluationSet:
    """Real scans are resized whole to the first sample's shape."""
    data = with_modality(load_config().data, modality)
    data.window, cache = list(window or data.window), volume_cache(data)
    listing = list_samples(synthetic, preprocessing(data), cache)
    data.shape = list(to_ras(read_scan(listing.cases[0])).voxels.shape[1:])
    settings = preprocessing(data)
    scans = RealScans.of(cohort_in(real, held_out, settings, cache), settings)
    return EvaluationSet(
        str(synthetic),
        scans,
        samples_in(listing, settings, scans.geometry),
        MemorisationCheck.of(scans),
        folder_contents(synthetic, listing.cases),
        synthetic_labels=listing.labels,
        follows_inputs=follow_inputs(listing.cases),
        settings={"samples": recorded_settings(listing.cases)},
    )
