"""Which scans in a folder are samples, and whether a run's model made them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from unet3d.data.cohort.labelling import label_cohort
from unet3d.data.findings import by_cause, show_some
from unet3d.data.formats import nifti
from unet3d.data.formats.records import CHANNELS, LABELS, record_of
from unet3d.data.formats.volumes import read_origin
from unet3d.data.layouts import list_cohort
from unet3d.data.layouts.listing import Listing
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.jobs.checkpoints import open_checkpoint
from unet3d.jobs.evaluate.sample_checks import check_samples
from unet3d.jobs.trained_run import TrainedRun
from unet3d.runtime.console import say
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.folders import checkpoint_steps
from unet3d.structs import Case

_SETTINGS = ("model", "seed", "sampler", "steps", "guidance", "autoguidance", "strength")
_TOLD = ("set-aside", "not-hu", "lost-geometry", "header-conflict")  # Of other generators' files.


def list_samples(folder: Path, settings: Preprocessing, cache: Cache) -> Listing:
    """Beside samples of ours, any other scan is taken to be real. Without them, all are samples."""
    listing = list_cohort(folder, cache, modality=settings.modality)
    listing.cases = [case for case in listing.cases if Path(case.name).parts[0] != CHANNELS]
    ours = [case for case in listing.cases if case.origin.is_sample]
    files = [case.image for case in listing.cases]
    if not ours and (folder / "imagesTr").is_dir():  # Plain samples may lie beside a dataset.
        for path in sorted(folder.glob("[!.]*")):
            files.append(path)
            case, mask = (
                Case(path.name, path, origin=read_origin(path)),
                folder / LABELS / path.name,
            )
            if case.origin.is_sample:
                ours.append(case.with_mask(mask if mask.is_file() else None))
        listing = replace(listing, labels={}) if ours else listing
    samples = ours or listing.cases
    others = sorted(case.name for case in set(listing.cases) - set(samples))
    # A damaged file has lost its mark, and may have been a sample.
    damaged = [Case(path.name, path) for path in files if ours and nifti.is_damaged(path)]
    findings = listing.findings + check_samples([*samples, *damaged], settings)
    if errors := [str(finding) for finding in by_cause(findings) if finding.fatal]:
        raise InputError(f"--synthetic: {folder} has problems:\n{bullet_list(errors)}")
    for finding in by_cause(each for each in findings if each.code in _TOLD and not ours):
        say(f"Warning: {finding}")
    if others:
        say(
            f"{len(others)} scans in {folder} are not marked as samples, and are not measured: "
            f"{show_some(others, 3)}."
        )
    listing = replace(listing, cases=samples)
    if any(case.structures for case in listing.cases):  # They were written as DICOM.
        label_cohort(listing, replace(settings, structures=(), label_names={}))
    return listing


def _records(cases: Sequence[Case]) -> dict[Path, dict[str, Any]]:
    found = {case.image: record_of(case.image) for case in cases}
    return {path: record for path, record in found.items() if record}


def _kept_digests(run: TrainedRun, network: Any) -> set[str]:
    digests = set()
    for step in checkpoint_steps(run.folder):
        with suppress(InputError):  # Damaged, or pruned just now.
            digests.add(weights_digest(network, open_checkpoint(run.folder, str(step)).ema))
    return digests


def require_made_by(run: TrainedRun, network: Any, own: str, cases: Sequence[Case]) -> None:
    """`own` is the digest of the weights that are being evaluated."""
    records = _records(cases)
    others = {path: each for path, each in records.items() if each["request"].get("model") != own}
    unknown = {
        path: each["request"].get("model")
        for path, each in others.items()
        if each.get("run") is None or each["run"] != run.identity
    }
    kept = _kept_digests(run, network) if unknown else set()
    foreign = [path for path, digest in unknown.items() if digest not in kept]
    may_have_pruned = len(checkpoint_steps(run.folder)) >= run.config.train.keep_checkpoints
    if foreign and may_have_pruned and not any("run" in records[path] for path in foreign):
        say(
            f"Warning: {len(foreign)} samples are from weights that {run.path} does not hold. "
            "Their records name no run, and so cannot tell an earlier checkpoint from another run."
        )
        return
    if foreign:
        raise InputError(
            f"--synthetic: by their records, another model than that of {run.path} made these:\n"
            f"{bullet_list(list(map(str, foreign)), 5)}\nGive the run that made them, or judge "
            "them without a run: --real DIR --synthetic DIR."
        )
    if others:
        say(
            f"Warning: {len(others)} samples are from another checkpoint of this run than the one "
            "that is diagnosed. --checkpoint chooses that."
        )


def recorded_settings(cases: Sequence[Case]) -> dict[str, Any]:
    """Say how the samples were made, by their records. A setting in which they differ is a list."""
    requests = [record["request"] for record in _records(cases).values()]
    settings = {}
    requests = [each | {"autoguidance": each.get("autoguidance") or 1.0} for each in requests]
    for key in _SETTINGS if requests else ():
        values = list({repr(each.get(key)): each.get(key) for each in requests}.values())
        settings[key] = values[0] if len(values) == 1 else values
    return settings


def follow_inputs(cases: Sequence[Case]) -> bool:
    """Whether any of the samples was made for a mask or from an image, real or not."""
    requests = [record["request"] for record in _records(cases).values()]
    if any(request.get(name) for name in ("mask", "scan", "images") for request in requests):
        return True
    return any(case.origin.is_sample and not case.origin.may_be_shown for case in cases)
