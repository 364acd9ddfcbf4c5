"""Write a cohort as an nnU-Net dataset, with no resampling of its scans."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.config.data import preprocessing, volume_cache
from unet3d.config.load import with_modality
from unet3d.config.schema import DataConfig
from unet3d.data.cohort.survey import Survey, survey
from unet3d.data.findings import by_cause, problems_in
from unet3d.data.formats.files import stem_of
from unet3d.data.formats.nifti import write_nifti
from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.grid import from_ras
from unet3d.data.geometry.resample import interpolated, resample_labels
from unet3d.data.geometry.shear import without_shear
from unet3d.data.layouts.decathlon import list_decathlon
from unet3d.data.layouts.description import ORIGINS, ORIGINS_VERSION
from unet3d.data.layouts.listing import Listing
from unet3d.data.modality import modality_named
from unet3d.data.preparation.masks import mask_origin
from unet3d.data.preparation.preprocess import Preprocessing, read_checked, read_masks
from unet3d.data.vocabulary import IGNORE, find_vocabulary, label_indices, show_labels
from unet3d.data.writers.folds import FOLDS, identifier_of, read_folds
from unet3d.data.writers.nnunet import channel_table
from unet3d.origin import Origin
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.ownership import Ledger, checksum
from unet3d.structs import MASK, Case, Kind, Modality, Vocabulary, Volume

_ENDING = ".nii.gz"


def _identifiers(cases: Sequence[Case]) -> dict[str, Case]:
    """A series is named for its patient, and a file for its path."""
    named: dict[str, Case] = {}
    taken = set()
    for case in cases:
        path = Path(case.name)
        plain = path.with_name((stem_of(path) or path.name).removesuffix("_0000")).as_posix()
        wanted = (case.patient or plain) if case.slices else plain
        # nnU-Net takes a dot for the start of the file's ending.
        identifier = first = re.sub(r"[^A-Za-z0-9-]+", "_", wanted).strip("_")[-100:] or "case"
        for number in range(2, len(cases) + 2):
            if identifier.casefold() in taken:
                identifier = f"{first}_{number}"
        named[identifier] = case
        taken.add(identifier.casefold())
    return named


def _with_every_channel(root: Path, data: DataConfig) -> DataConfig:
    """Unless the user chose some, take all that dataset.json names, in its order."""
    if data.channels or not (root / "imagesTr").is_dir():
        return data
    names = list_decathlon(root).channels
    if len(names) < 2:
        return data
    named = [each for each in map(modality_named, names) if each]
    # A first channel whose name says nothing, such as "water", is like the others, or as given.
    first = modality_named(names[0]) or (Modality.MR if Modality.MR in named else data.modality)
    return with_modality(replace(data, channels=names), first)


def _usable(root: Path, data: DataConfig) -> Survey:
    """Every check runs before a file is written."""
    settings, cache = preprocessing(data), volume_cache(data)
    found = survey(root, settings, cache, include_samples=True, whole=True, partial_masks=True)
    if found.listing.census:
        say(f"DICOM: {found.listing.census}.")
    if found.errors and (data.on_error == "stop" or not found.cached):
        raise problems_in(root, found.errors)
    for finding in by_cause(found.findings):
        if finding.code not in ("no-mask", "empty-mask", "regions"):  # These speak of training.
            say(f"{'Skipped' if finding.fatal else 'Note'}: {finding}")
    return found


def _volumes(case: Case, settings: Preprocessing, vocabulary: Vocabulary) -> list[Volume]:
    """Return the case's channels and then its labels, each with the origin of its own file."""
    stored, scan = read_checked(case, settings)

    def as_written(voxels: np.ndarray, origin: Origin, air: int | None) -> Volume:
        volume = Volume(from_ras(voxels, stored.affine), stored.affine, origin=origin)
        return without_shear(volume, air)

    volumes = [as_written(scan.voxels, stored.origin, settings.modality.air)]
    for name in settings.channels[1:]:
        channel = read_volume(case.images[name], settings.trust, case.components.get(name))
        air = settings.modalities[name].air
        placed = interpolated(channel, scan.affine, scan.shape, air)
        volumes.append(as_written(placed.voxels, channel.origin, air))
    if vocabulary.labels and (mask := read_masks(case, stored, settings, [])[0]):
        labels = label_indices(resample_labels(mask, scan.affine, scan.shape).voxels, vocabulary)
        volumes.append(as_written(labels, mask_origin(case), None))
    if volumes[0].shape != stored.shape:
        say(f"{case.name} has a gantry tilt, which ITK cannot read, so its slices were shifted.")
    return volumes


def _paths(
    out: Path, identifier: str, is_labelled: bool, is_test: bool, channels: int
) -> list[Path]:
    side = "Ts" if is_test else "Tr"
    names = [f"images{side}/{identifier}_{number:04d}{_ENDING}" for number in range(channels)]
    if is_labelled:
        names.append(f"labels{side}/{identifier}{_ENDING}")
    return [out / name for name in names]


def _require_room(ledger: Ledger, paths: Sequence[Path], overwrite: bool) -> list[Path]:
    """Return what an earlier conversion wrote, and this one does not."""
    out = ledger.folder
    present = [*out.glob("imagesT[rs]/[!.]*"), *out.glob("labelsT[rs]/[!.]*")]
    for path in (*paths, *present):
        ledger.require(path, "--out")
    if (out / "dataset.json").exists() and not overwrite:  # It is written last.
        raise InputError(f"--out: {out} holds a dataset. Choose another, or pass --overwrite.")
    return sorted(set(present) - set(paths))


def _with_sides(cases: Sequence[Case]) -> list[Case]:
    """One scan that is marked with a side speaks for all of its patient's."""
    sides = {case.patient: case.split for case in cases if case.patient and case.split}
    return [replace(case, split=case.split or sides.get(case.patient or "")) for case in cases]


def _label_table(listing: Listing, vocabulary: Vocabulary, data: DataConfig) -> dict[str, Any]:
    """Return the keys of dataset.json that name the labels. Regions stay, unless labels change."""
    names = list(vocabulary.labels) or ["background"]
    if not listing.regions or data.labels or data.label_names:
        return {"labels": {name: index for index, name in enumerate(names)}}
    indices = {value: index for index, value in enumerate(vocabulary.labels.values())}
    regions: dict[str, list[int]] = {}
    for name, values in listing.regions.items():
        if kept := [indices[value] for value in values if value in indices]:
            regions[name] = kept
    painted = [name for name, values in listing.regions.items() if values != [0]]
    order = [
        indices.get(value, regions[name][0])
        for name, value in zip(painted, listing.region_order, strict=False)
        if name in regions
    ]
    labels = {name: own if len(own) > 1 else own[0] for name, own in regions.items()}
    return {"labels": labels, "regions_class_order": order} if order else {"labels": labels}


def _description(
    found: Survey, cases: Mapping[str, Case], labels: dict[str, Any], channels: dict[str, str]
) -> str:
    patients = found.group_names()
    origins = {
        identifier: {"patient": patients[case.name].partition(" ")[2], "source": case.name}
        | ({"split": case.split} if case.split else {})
        # By these, a sample that was made from a source file is traced to its patient.
        | {
            kind: checksum(path)
            for kind, path in {"scan": case.image, MASK: case.mask}.items()
            if path and path.is_file()
        }
        for identifier, case in cases.items()
    }
    description = {
        "channel_names": channels,
        **labels,
        "file_ending": _ENDING,
        "numTraining": len(cases),
        ORIGINS: {"format_version": ORIGINS_VERSION, "cases": origins},
    }
    return json.dumps(description, indent=1) + "\n"


def _folds(root: Path, cases: Mapping[str, Case]) -> list[dict[str, list[str]]]:
    """Return the source's own folds, or else one for the cases that are marked to validate."""
    if (root / "imagesTr").is_dir() and (root / FOLDS).is_file():
        renamed = {identifier_of(case.name): identifier for identifier, case in cases.items()}
        return [
            {"train": [renamed[each] for each in train], "val": [renamed[each] for each in val]}
            for train, val in read_folds(root / FOLDS, renamed)
        ]
    held_out = [identifier for identifier, case in cases.items() if case.split == "validation"]
    training = [identifier for identifier in cases if identifier not in held_out]
    return [{"train": training, "val": held_out}] if held_out else []


def convert(root: Path, data: DataConfig, out: Path, overwrite: bool) -> str:
    """Return a summary."""
    data = _with_every_channel(root, replace(data, crop=None, spacing=None))
    ledger, found = Ledger(out, "convert"), _usable(root, data)
    for case in found.listing.cases:
        for path in (case.image, *case.images.values()):
            if path.resolve().is_relative_to(out.resolve()):
                raise InputError(f"--out: {out} holds the input {path}. Choose another place.")
    listing = found.listing
    usable = [case for case in listing.cases if case.name in found.cached]
    cases = _identifiers(_with_sides(usable))
    labelled = {name for name, case in found.cached.items() if MASK in case.images}
    vocabulary, reads, cached = Vocabulary(), {MASK: Kind.LABEL_MAP}, [*found.cached.values()]
    if labelled:
        held, chosen = {value for case in cached for value in case.label_values}, data.labels
        if chosen and listing.labels.get(IGNORE) in held:  # It is no background either.
            chosen = [*chosen, IGNORE]
        vocabulary = find_vocabulary(cached, (), reads, listing.labels, chosen)
        if absent := [
            name for name, value in listing.labels.items() if value and value not in held
        ]:
            say(f"Note: no mask holds {', '.join(absent)}, so the dataset has no such label.")
    # nnU-Net wants a mask for every training case.
    is_test = {
        identifier: case.split == "test" or bool(labelled and case.name not in labelled)
        for identifier, case in cases.items()
    }
    settings = preprocessing(data)
    settings = replace(settings, structures=tuple(listing.structures or settings.structures))
    channels = channel_table(settings.modalities)
    paths = {
        i: _paths(out, i, case.name in labelled, is_test[i], len(channels))
        for i, case in cases.items()
    }
    training = {i: case for i, case in cases.items() if not is_test[i]}
    described, folds_path, folds = out / "dataset.json", out / FOLDS, _folds(root, training)
    with ExitStack() as stack:
        stack.enter_context(claim_folder(out, "--out", ["images??", "labels??"]))
        wanted = [described, *(path for own in paths.values() for path in own)]
        if folds:
            wanted.append(folds_path)
        for stale in (*_require_room(ledger, wanted, overwrite), described):
            stale.unlink(missing_ok=True)
        if ledger.may_write(folds_path):
            folds_path.unlink(missing_ok=True)
        bar = stack.enter_context(progress_bar("Converting", len(cases), "case"))
        for identifier, case in cases.items():
            volumes = _volumes(case, settings, vocabulary)
            for path, volume in zip(paths[identifier], volumes, strict=True):
                with ledger.writing(path) as partial:
                    write_nifti(partial, volume)
            bar.update()
        if folds:
            ledger.write_text(folds_path, json.dumps(folds, indent=1) + "\n")
        labels = _label_table(listing, vocabulary, data)
        ledger.write_text(described, _description(found, training, labels, channels))

    summary = f"{len(training)} cases are in {out / 'imagesTr'}."
    if len(channels) > 1:
        summary += f" Their channels are {', '.join(channels.values())}."
    if folds:
        summary += f" {FOLDS} says which of them validate."
    if len(listing.channels) > 1 and not data.channels:
        joined = ",".join(listing.channels)
        summary += f" Each contrast is a case of its own. data.channels=[{joined}] joins them."
    if others := len(cases) - len(training):
        summary += f" {others} have no mask or are marked test, and are in imagesTs."
    if not labelled:
        return f"{summary} None has a mask, which nnU-Net needs."
    return f"{summary} Labels: {show_labels(labels['labels'])}."
