"""Find a run's cohort again, and say what has changed since it began."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.stored import StoredSplit, scan_digest
from unet3d.data.cohort.survey import Survey
from unet3d.data.findings import by_cause
from unet3d.data.formats.files import stem_of
from unet3d.runtime.errors import InputError, bullet_list


@dataclass(frozen=True)
class MatchedSplit:
    """A run's split, with the names and digests that its cases have now."""

    split: StoredSplit
    changes: list[str] = field(default_factory=list)  # What reads differently, in words.
    lost: list[str] = field(default_factory=list)  # The stored cases that nothing stands for.


def _series_uid(name: str) -> str | None:
    """A series is named by its folder, its UID and, if it holds several volumes, a number."""
    found = re.search(r"(?:^|/)(\d+(?:\.\d+){2,})(?:-\d+)?$", name)
    return found[1] if found else None


def successors(digests: dict[str, str], found: Survey) -> dict[str, list[str]]:
    """Return the cases that now hold each stored one's scan: by its voxels, or else its series."""
    by_scan, by_series = defaultdict(list), defaultdict(list)
    for case in found.listing.cases:
        if case.name in found.cached:
            by_scan[scan_digest(found.cached[case.name].digest)].append(case.name)
            if case.slices:
                by_series[_series_uid(case.name) or case.name].append(case.name)
    matches = {}
    for name, digest in digests.items():
        copies = by_scan[scan_digest(digest)]
        matches[name] = [name] if name in copies else copies or by_series[_series_uid(name) or name]
    return matches


def _is_on_disk(name: str, root: Path) -> bool:
    if root.is_file():
        return (root.parent / name).exists()
    source = Path(name) if stem_of(Path(name)) else Path(name).parent  # A series' folder.
    return (root / source).exists() or (root / "imagesTr" / source).exists()


def _is_same(digest: str, now: str) -> bool:
    return digest in (now, scan_digest(now))  # A scan that had no mask may have gained one.


def match_cases(stored: StoredSplit, found: Survey) -> MatchedSplit:
    """Bring an outdated split up to date. Each scan stays on its side.

    A file that is gone or has other voxels is not the readers' doing. It keeps its entry, so that
    `cohort_changes` reports it.
    """
    if not stored.is_outdated:
        return MatchedSplit(stored)
    training, validation = dict[str, str](), dict[str, str]()
    changes, lost = [], []
    for before, now in ((stored.training, training), (stored.validation, validation)):
        for name, cases in successors(before, found).items():
            is_listed = name in found.cached or name in found.listing.generated
            if not cases and (is_listed or not _is_on_disk(name, found.root)):
                now[name] = before[name]
            elif not cases:
                lost.append(name)
                changes.append(
                    f"{name} is left out. {found.unusable.get(name, 'It is set aside.')}"
                )
            elif cases != [name]:
                changes.append(f"{name} is now {' and '.join(cases)}")
            elif not _is_same(before[name], found.cached[name].digest):
                changes.append(f"{name} has other voxels or labels")
            now |= {case: found.cached[case].digest for case in cases}
    if not training:  # Nothing to go on with, so the stored cases are reported as missing.
        return MatchedSplit(stored)
    for name in sorted(training.keys() & validation.keys()):
        del validation[name]
        changes.insert(0, f"{name} is no longer held out, since a part of it was trained on")
    samples = [name for name in training if name in found.listing.generated]
    split = replace(stored, training=training, validation=validation, samples=samples)
    return MatchedSplit(replace(split, is_outdated=False), changes, lost)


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
        elif not _is_same(digest, found.cached[name].digest):
            changes.append(f"{name} has changed")
    if changes:  # A case that could not even be listed looks missing, and these say why.
        changes += [str(finding) for finding in by_cause(found.listing.findings) if finding.fatal]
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
