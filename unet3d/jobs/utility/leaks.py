"""Refuse a comparison in which test patients, or labels that the baseline lacks, could leak in."""

from collections.abc import Iterable, Sequence

from unet3d.data.cohort.stored import scan_digest
from unet3d.data.cohort.survey import Survey
from unet3d.data.formats.records import record_of
from unet3d.data.preparation.profile import duplicates
from unet3d.jobs.trained_run import TrainedRun
from unet3d.jobs.training_scans import training_scans
from unet3d.jobs.utility.folders import labelled_cases
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.ownership import checksum
from unet3d.structs import MASK, SCAN, Case


def also_in(found: Survey, other: Survey, cases: Iterable[str] | None = None) -> list[str]:
    """Return the cases of `found` whose scan is in `other` too, or among these `cases` of it."""
    names = other.profiles if cases is None else cases
    profiles = {f"other/{name}": other.profiles[name] for name in names}
    profiles |= {f"own/{name}": each for name, each in found.profiles.items()}
    pairs = (pair for pair in duplicates(profiles) if pair[1].startswith("other/"))
    return [copy.removeprefix("own/") for copy, _ in pairs if copy.startswith("own/")]


def require_unseen(test: Survey, seen: Survey, where: str) -> None:
    patients = {case.patient for case in seen.listing.cases} - {None}
    shared = {case.name for case in test.listing.cases if case.patient in patients}
    if shared := shared | set(also_in(test, seen)):
        raise InputError(
            f"--test: these scans, or their patients, are also in {where}:\n"
            f"{bullet_list(sorted(shared), 5)}\nTest on patients that no model has seen."
        )


def require_unlearnt(test: Survey, run: TrainedRun) -> None:
    """The models that the run builds on may have learnt from other scans than its own."""
    learnt = training_scans(run).digests
    if seen := [name for name, case in test.cached.items() if scan_digest(case.digest) in learnt]:
        raise InputError(
            f"--test: {run.path}, or a model that it builds on, learnt from these scans:\n"
            f"{bullet_list(seen, 5)}\nTest on patients that no model has seen."
        )


def require_same_labels(run: TrainedRun, own: Survey, labelled: Survey) -> None:
    """`own` is the run's data."""
    known = also_in(own, labelled, [case.name for case in labelled_cases(labelled)])
    trained_on = run.training_cases or {}
    further = [c.name for c in labelled_cases(own) if c.name in trained_on and c.name not in known]
    if further:
        raise InputError(
            f"--run: {run.path} learnt from labels that the baseline lacks, which would flatter "
            f"its samples:\n{bullet_list(further, 5)}\nTrain it on the labelled scans alone."
        )


def require_fair_samples(run: TrainedRun, samples: Sequence[Case], labelled: Survey) -> None:
    """Whatever scan or mask a sample was made from must be one that the baseline has too."""
    paths = {path for case in labelled.listing.cases for path in (case.image, case.mask) if path}
    allowed = set(map(checksum, paths))
    for sample in samples:
        record = record_of(sample.image)
        if record.get("run") is None or record["run"] != run.identity:
            raise InputError(
                f"--synthetic: no record says that {run.path} made {sample.image}. Give the --out "
                "of `unet3d sample` with its folder records, and the run that it sampled."
            )
        for given in filter(None, map(record["request"].get, (SCAN, MASK))):
            if given["sha256"] not in allowed:
                raise InputError(
                    f"--synthetic: {sample.image} was made from {given['name']}, which is no file "
                    "of LABELLED, and so might hold a test patient or further labels. Sample from "
                    "that folder alone. It may also hold scans that have no mask."
                )
