"""Train segmenters with and without samples. The same command again finishes what is missing."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.config.data import volume_cache
from unet3d.config.keys import key_of
from unet3d.config.load import with_modality
from unet3d.config.schema import DataConfig
from unet3d.data.cohort.stored import read_split
from unet3d.data.cohort.survey import Survey
from unet3d.data.geometry.grid import centred_affine
from unet3d.data.layouts import list_cohort
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.utility.scans import CopyPaste, LabelledScan
from unet3d.evaluation.utility.segmenter import Plan, Segmenter, Source, dice, one_of
from unet3d.evaluation.utility.verdict import (
    BASELINE,
    CEILING,
    COPY_PASTE,
    SAMPLES,
    TRANSFER,
    has_headroom,
    utility_section,
)
from unet3d.jobs.evaluate.samples import list_samples
from unet3d.jobs.options import ModelOptions
from unet3d.jobs.trained_run import TrainedRun
from unet3d.jobs.utility import leaks
from unet3d.jobs.utility.folders import ScanReader, labelled_cases, surveyed
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, record_text
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.upgrades import upgrade_utility_settings
from unet3d.structs import Volume

_SIDES = ("twins", "one_sided")
_FLIPS = "data.augment.flip_probability"
FORMAT_VERSION = 1
RESULTS = "utility.json"


@dataclass(frozen=True, kw_only=True)
class UtilityOptions(ModelOptions):
    labelled: Path
    test: Path
    out: Path
    ceiling: Path | None
    synthetic: Path | None
    run: Path | None
    steps: int = 1000
    seeds: int
    voxel: float | None
    patch: int
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Arm:
    sources: Sequence[Source]
    scans: Sequence[LabelledScan]  # All that the sources draw from.


def _digest(scans: Sequence[LabelledScan]) -> str:
    digest = hashlib.sha256()
    for scan in scans:
        digest.update(scan.values.round().astype(np.int32).tobytes() + scan.labels.tobytes())
    return digest.hexdigest()[:32]


def _with_masks(folder: Path, data: DataConfig) -> Survey:
    found = surveyed(folder, data)
    if not labelled_cases(found):
        raise InputError(f"{folder} holds no real scan with a mask. See `unet3d audit`.")
    return found


def _require_label(scans: Sequence[LabelledScan], folder: Path, reader: ScanReader) -> None:
    if not any(scan.labels.any() for scan in scans):
        raise InputError(
            f"No mask in {folder} shows {', '.join(reader.labels)} at voxels of "
            f"{max(reader.spacing):g} mm. Check the labels' names, or give a smaller --voxel."
        )


def _samples(
    options: UtilityOptions, data: DataConfig, reader: ScanReader, labelled: Survey, test: Survey
) -> tuple[list[LabelledScan], bool]:
    """Return the samples, and whether all that is segmented has been inserted into them."""
    assert options.run is not None and options.synthetic is not None
    run = TrainedRun(options.run, trust_remote_code=options.trust_remote_code)
    if root := run.config.data.root:
        if not Path(root).exists():
            raise InputError(f"--run: {run.path} was trained on {root}, which is gone. Restore it.")
        own = surveyed(Path(root), data, read_split(run.folder))
        leaks.require_unseen(test, own, f"the data of {run.path}")
        leaks.require_same_labels(run, own, labelled)
    leaks.require_unlearnt(test, run)
    listing = list_samples(options.synthetic, reader.settings, volume_cache(data))
    leaks.require_fair_samples(run, listing.cases, labelled)
    samples = reader.read([case for case in listing.cases if case.mask], listing.labels, {})
    _require_label(samples, options.synthetic, reader)
    inserted = run.pipeline().inserted_label or ""
    return samples, [name.casefold() for name in reader.labels] == [inserted.casefold()]


def _arms(
    options: UtilityOptions, data: DataConfig, reader: ScanReader, labelled: Survey, test: Survey
) -> dict[str, Arm]:
    """Return the arms in the order in which they are trained."""
    real = reader.read_survey(labelled)
    _require_label(real, options.labelled, reader)
    draw = one_of(real)
    arms = {BASELINE: Arm([draw], real)}
    if options.ceiling:
        more = _with_masks(options.ceiling, data)
        leaks.require_unseen(test, more, "--ceiling")
        known = leaks.also_in(more, labelled, [case.name for case in labelled_cases(labelled)])
        if not (further := reader.read_survey(more, leave_out=known)):
            raise InputError(f"--ceiling: {options.ceiling} adds no labelled scan. Give more.")
        _require_label(further, options.ceiling, reader)
        arms[CEILING] = Arm([one_of(real + further)], real + further)
    if options.synthetic:
        samples, are_inserted = _samples(options, data, reader, labelled, test)
        if are_inserted:
            paste = CopyPaste(real, reader.settings.modality)
            arms[COPY_PASTE] = Arm([draw, lambda rng: paste(draw(rng), rng)], real)
        arms[SAMPLES] = Arm([draw, one_of(samples)], real + samples)
    return arms


def _transfer(
    options: UtilityOptions, reader: ScanReader, test: Sequence[LabelledScan]
) -> dict[str, float] | None:
    """Return the Dice of labels that the run's model carries over with no segmenter, if it can."""
    assert options.run is not None
    run = TrainedRun(options.run, trust_remote_code=options.trust_remote_code)
    model = run.pipeline().pipelines[0]

    names, (depth, height, width) = model.denoiser.conditioner.vocabulary.labels, reader.spacing
    found = []
    for scan in test:
        affine = centred_affine(scan.values.shape, (depth, height, width))
        if (labels := model.transferred_labels(Volume(scan.values[None], affine))) is None:
            return None
        found.append(reader.renumbered(labels, names))
    return _dice_by_patient(found, test)


def _dice_by_patient(found: Iterable[np.ndarray], test: Sequence[LabelledScan]) -> dict[str, float]:
    scores: dict[str, list[float]] = {}
    for labels, scan in zip(found, test, strict=True):
        scores.setdefault(scan.patient, []).append(dice(scan.where_known(labels), scan.labels))
    return {patient: float(np.mean(each)) for patient, each in scores.items()}


def _earlier_arms(path: Path, settings: dict[str, Any], arms: dict[str, Arm]) -> dict[str, Any]:
    """Return the results so far. Those of other settings or scans are never replaced."""
    stored = {"settings": settings, "arms": {}}
    if path.exists():
        stored = read_record(path, FORMAT_VERSION, ("settings", "arms"))
    before = upgrade_utility_settings(stored["settings"])
    changed = [key for key, value in settings.items() if before.get(key) != value]
    flips_differ = any(key in changed for key in _SIDES)
    changed = [key for key in changed if key not in _SIDES]
    for name, arm in arms.items():
        begun = {"scans": len(arm.scans), "digest": _digest(arm.scans), "dice": []}
        if stored["arms"].setdefault(name, begun)["digest"] != begun["digest"]:
            changed.append(f"the scans for {name}")
    if changed:
        raise InputError(
            f"--out: {path} holds a comparison that differs in {', '.join(changed)}. Choose "
            "another place."
        )
    if flips_differ:
        say(
            f"Warning: the finished segmenters of {path} may have flipped sided labels onto the "
            "wrong side, which lowers their Dice. Choose another --out to train them anew."
        )
    return stored["arms"]


def _with_stated_modality(options: UtilityOptions, data: DataConfig) -> DataConfig:
    """As in the audit, DICOM tags or dataset.json give the modality, unless the user has."""
    if "data.modality" in map(key_of, options.overrides):
        return data
    listing = list_cohort(options.labelled, volume_cache(data), channels=data.channels or ())
    return with_modality(data, listing.modality or data.modality)


def _asked_flips(options: UtilityOptions, data: DataConfig) -> float | None:
    """Return the flip probability if the user has given one. The other augmentation is fixed."""
    keys = set(map(key_of, options.overrides))
    if others := sorted(key for key in keys - {_FLIPS} if key.startswith("data.augment")):
        raise InputError(f"{others[0]} does not apply to the segmenter. Only {_FLIPS} does.")
    return data.augment.flip_probability if _FLIPS in keys else None


def measure_utility(options: UtilityOptions, data: DataConfig) -> Report:
    flips, data = _asked_flips(options, data), _with_stated_modality(options, data)
    device, precision = options.checked_hardware()
    labelled, unseen = _with_masks(options.labelled, data), _with_masks(options.test, data)
    leaks.require_unseen(unseen, labelled, str(options.labelled))
    reader = ScanReader.fitted_to(labelled, data, options.voxel)
    arms = _arms(options, data, reader, labelled, unseen)
    test = [scan for scan in reader.read_survey(unseen) if scan.labels.any()]
    if left_out := len(unseen.cached) - len(test):
        say(f"{left_out} test scans show no label at these voxels, and so have no Dice.")
    _require_label(test, options.test, reader)
    if len({scan.patient for scan in test}) < 2:
        raise InputError(f"--test: {options.test} has one labelled patient. Give two or more.")
    plan = Plan.of(
        arms[BASELINE].scans, reader.labels, reader.spacing, options.patch, options.steps, flips
    )
    if flips and plan.one_sided:
        say(f"Warning: {_FLIPS} mirrors {', '.join(plan.one_sided)}, which keep to one side.")
    settings = {"labels": list(plan.labels), "spacing": reader.spacing, "patch": plan.patch}
    settings |= {"steps": plan.steps, "precision": precision, "test scans": _digest(test)}
    settings |= {"twins": plan.twins, "one_sided": plan.one_sided, _FLIPS: flips}

    path, ledger = options.out / RESULTS, Ledger(options.out, "utility")
    scores: dict[str, np.ndarray] = {}
    with claim_folder(options.out, "--out"):
        results = _earlier_arms(path, settings, arms)
        record = {"settings": settings, "arms": results}
        for name, arm in arms.items():
            by_seed = results[name]["dice"]
            for seed in range(len(by_seed), options.seeds):
                segmenter = Segmenter(plan, seed, device, precision)
                with progress_bar(f"{name.capitalize()}, seed {seed}", plan.steps, "step") as bar:
                    segmenter.train(arm.sources, bar.update)
                by_seed.append(_dice_by_patient(map(segmenter.segment, test), test))
                ledger.write_text(path, record_text(FORMAT_VERSION, record))
            scores[name] = np.array([list(each.values()) for each in by_seed[: options.seeds]])
            if name == CEILING and not has_headroom(scores):
                break
        if SAMPLES in scores and (carried := _transfer(options, reader, test)):
            scores[TRANSFER] = np.tile(list(carried.values()), (options.seeds, 1))
            record["label_transfer"] = carried
        section = utility_section(scores)
        ledger.write_text(path, record_text(FORMAT_VERSION, record | dict(section.record)))
    return Report("Utility", [section])
