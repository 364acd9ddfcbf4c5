"""Find a run's cohort again, and say what has changed since it began."""

from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.stored import StoredSplit, scan_digest
from unet3d.data.cohort.survey import Survey
from unet3d.runtime.errors import InputError, bullet_list


def _held_out(split: StoredSplit, found: Survey) -> dict[str, str]:
    """A stored split may hold samples out. They say nothing of real scans, and are dropped."""
    samples = found.listing.generated
    return {name: digest for name, digest in split.validation.items() if name not in samples}


def cohort_changes(split: StoredSplit, found: Survey) -> list[str]:
    changes = []
    for name, digest in (split.training | _held_out(split, found)).items():
        if name in found.unusable:
            changes.append(f"{name} cannot be used. {found.unusable[name]}")
        elif name not in found.cached:
            changes.append(f"{name} is missing")
        # A scan that had no mask may have gained one.
        elif digest not in (found.cached[name].digest, scan_digest(found.cached[name].digest)):
            changes.append(f"{name} has changed")
    if changes:  # A case that could not even be listed looks missing, and these say why.
        changes += [str(finding) for finding in found.listing.findings if finding.fatal]
    return changes


def restore_cohort(split: StoredSplit, found: Survey) -> Cohort:
    """Return the cohort that a run began with, in its order. It must be unchanged."""
    if differences := cohort_changes(split, found):
        raise InputError(
            f"Cannot resume: the data differs from the run's.\n{bullet_list(differences)}\n"
            "Restore these files, or start a new run.dir with train.init_from set to this run."
        )
    training = [found.cached[name] for name in split.training]
    return Cohort(training, [found.cached[name] for name in _held_out(split, found)])
