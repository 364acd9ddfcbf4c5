"""Check and cache a whole cohort, in parallel. Training and `unet3d audit` both go through it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from unet3d.data.cohort import notes
from unet3d.data.cohort.labelling import label_cohort
from unet3d.data.cohort.split import group_cases, split_conflict
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.findings import UnusableError
from unet3d.data.formats.files import stem_of
from unet3d.data.layouts import list_cohort
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.official_split import leave_test_set_out
from unet3d.data.preparation.cache import Cache, CachedCase
from unet3d.data.preparation.masks import crop_label
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.preparation.profile import Profile, duplicates
from unet3d.runtime.console import no_progress, progress_bar
from unet3d.runtime.limits import BYTES_A_VOXEL
from unet3d.runtime.memory import available_cores, available_memory
from unet3d.structs import MASK, Case, Finding, Kind

_MOST_THREADS = 16
_MEMORY_PER_FILE_BYTE = 16  # Decompressed, then as floats.
_FILL_IN = "Point data.root at a manifest, and fill in its {} column"
_LACKS = {
    Kind.LABEL_MAP: (
        "needs-mask",
        "Give it one, or use condition=joint condition.label_head=true, which needs only some",
    ),
    Kind.CLASS: ("needs-class", f"{_FILL_IN}, or give each class a folder"),
    Kind.NUMBER: ("needs-input", _FILL_IN),
    Kind.IMAGE: ("needs-input", f"{_FILL_IN}. In an nnU-Net dataset, add that channel's file"),
}

Outcome = tuple[CachedCase, Profile] | Finding


@dataclass(frozen=True)
class Survey:
    """A checked and cached cohort. `cached`, `profiles` and `groups` hold only usable cases."""

    root: Path
    listing: Listing
    cached: dict[str, CachedCase]
    profiles: dict[str, Profile]
    groups: dict[str, list[Case]]
    findings: list[Finding]
    unusable: dict[str, Finding]  # Why each rejected case cannot be used.
    crop_label: int | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fatal]

    @property
    def left_out(self) -> list[Finding]:
        """The errors, and the notes of a test set."""
        return [each for each in self.findings if each.fatal or each.code == "test-set"]

    def requiring(self, reads: Mapping[str, Kind], optional: Sequence[str]) -> "Survey":
        """Return the survey without the cases that lack an input that the condition reads."""
        lacking, cached = {}, {}
        for name, case in self.cached.items():
            if absent := [
                each for each in reads if each not in (*case.images, *case.metadata, *optional)
            ]:
                code, fix = _LACKS[reads[absent[0]]]
                found = f"has no {absent[0]}"
                lacking[name] = Finding(code, case.source, found, fix.format(absent[0]))
            else:  # A case whose class or number changes is not the one that a run began with.
                values = (str(case.metadata[each]) for each in reads if each in case.metadata)
                cached[name] = replace(case, digest=" ".join([case.digest, *values]).casefold())
        groups = {
            key: [c for c in each if c.name not in lacking] for key, each in self.groups.items()
        }
        return replace(
            self,
            cached=cached,
            groups={key: each for key, each in groups.items() if each},
            findings=[*self.findings, *lacking.values()],
            unusable=self.unusable | lacking,
        )

    def group_names(self) -> dict[str, str]:
        """Each case's patient, or whatever else it shares with its duplicates."""
        return {case.name: key for key, group in self.groups.items() for case in group}


def _thread_count(cases: Sequence[Case], shape: Sequence[int]) -> int:
    largest = max(
        sum(file.stat().st_size for file in case.slices or [case.image]) for case in cases
    )
    each = _MEMORY_PER_FILE_BYTE * largest + BYTES_A_VOXEL * math.prod(shape) + 2**27
    affordable = available_memory() // 2 // each
    return max(min(available_cores(), affordable, _MOST_THREADS), 1)


def _outcomes(
    cases: Sequence[Case], settings: Preprocessing, cache: Cache, on_case: Callable[[str], object]
) -> Iterator[tuple[Case, Outcome]]:
    missing: dict[Case, Path] = {}
    for case in cases:
        on_case(str(case.image))
        try:
            path = cache.path_for(case, settings)
            entry = cache.find(case, path, settings)
        except UnusableError as error:
            yield case, error.finding
            continue
        if entry:
            yield case, entry
        else:
            missing[case] = path
    if not missing:
        return

    def fill(case: Case) -> Outcome:
        try:
            # Another node may have filled a shared cache in the meantime.
            path = missing[case]
            return cache.find(case, path, settings) or cache.fill(case, path, settings)
        except UnusableError as error:
            return error.finding

    # Threads will do: decompression and arithmetic release the GIL.
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(_thread_count(list(missing), settings.shape))
        stack.callback(pool.shutdown, cancel_futures=True)
        bar = stack.enter_context(progress_bar("Checking and caching", len(missing), "case"))
        for case, future in [(case, pool.submit(fill, case)) for case in missing]:
            on_case(str(case.image))
            yield case, future.result()
            bar.update()


def _leave_samples_out(listing: Listing, kept: Collection[str]) -> None:
    samples = listing.generated.difference(kept)
    listing.cases = [case for case in listing.cases if case.name not in samples]
    found = "was made by a model, as its header says, and is left out"
    fix = "To train on samples too, set data.include_samples=true"
    listing.findings += note("generated", sorted(samples), found, fix, shown=3)


def _shared_structures(listing: Listing) -> list[str]:
    """Return the structures that every folder of masks has a file for."""
    folders = [case.mask for case in listing.cases if case.mask and case.mask.is_dir()]
    names = [{stem for file in own.glob("[!.]*") if (stem := stem_of(file))} for own in folders]
    shared = set.intersection(*names)
    found, fix = "is a structure that some cases lack", "It is left out"
    rare = sorted(set.union(*names) - shared)
    listing.findings += note("missing-structure", rare, found, fix, shown=12)
    return sorted(shared)


def list_labelled(
    root: Path,
    settings: Preprocessing,
    cache: Cache,
    on_case: Callable[[str], object] = no_progress,
    reads: Mapping[str, Kind] = {},
    stored: StoredSplit | None = None,
    include_samples: bool = False,
    whole: bool = False,
) -> tuple[Listing, Preprocessing]:
    """Return the cases with their labels named, and the settings to read them with."""
    chosen = settings.modality, settings.channels
    listing = list_cohort(root, cache, on_case, reads, *chosen, with_test=whole)
    if not whole:  # A run keeps sight of the test cases that it has already seen.
        leave_test_set_out(listing, kept=stored.training | stored.validation if stored else ())
    if not include_samples:
        _leave_samples_out(listing, kept=stored.training if stored else ())
    if any(case.mask and case.mask.is_dir() for case in listing.cases):
        if not settings.structures and (whole or MASK in reads):
            listing.structures = list((stored and stored.structures) or _shared_structures(listing))
            settings = replace(settings, structures=tuple(listing.structures))
        listing.labels = {name: value for value, name in enumerate(settings.structures, 1)}
        return listing, settings
    label_cohort(listing, settings, stored.structures if stored else None)
    # A label map's values are selected after caching, so the selection stays out of the key.
    return listing, replace(settings, structures=())


def survey(
    root: Path,
    settings: Preprocessing,
    cache: Cache,
    on_case: Callable[[str], object] = no_progress,
    reads: Mapping[str, Kind] = {},
    optional: Sequence[str] = (),
    stored: StoredSplit | None = None,
    include_samples: bool = False,
    whole: bool = False,
) -> Survey:
    """List, check and cache the cases under `root`.

    `on_case` gets each file's name before it is read. A run that resumes passes its `stored` split,
    so that it keeps its labels and all its cases. `whole` adds what training may not need: a test
    set, and every structure in a folder of masks.
    """
    reads = {**reads, **dict.fromkeys(settings.channels[1:], Kind.IMAGE)}
    listing, settings = list_labelled(
        root, settings, cache, on_case, reads, stored, include_samples, whole
    )
    settings = replace(
        settings, crop_label=crop_label(settings.crop, listing.labels, listing.cases)
    )
    outcomes = dict(_outcomes(listing.cases, settings, cache, on_case))
    cache.drop_stale()
    findings, cached, profiles, unusable = list(listing.findings), {}, {}, {}
    for case in listing.cases:
        if isinstance(outcome := outcomes[case], Finding):
            findings.append(outcome)
            unusable[case.name] = outcome
            continue
        entry, profile = outcome
        warning = Finding(**entry.mask_warning) if entry.mask_warning else None
        if warning and warning.fatal and settings.mask_alignment != "world":
            findings.append(warning)
            unusable[case.name] = warning
            continue
        if warning and not warning.fatal:
            findings.append(warning)
        cached[case.name], profiles[case.name] = entry, profile

    copies = list(duplicates(profiles))
    for copy, original in copies:
        fix = "Both stay on one side of the split; remove one so that it does not count twice"
        found = f"is the same scan as {original}"
        findings.append(Finding("duplicate", cached[copy].source, found, fix, fatal=False))
    copies += [pair for pair in listing.twins if set(pair) <= cached.keys()]
    groups = group_cases([case for case in listing.cases if case.name in cached], copies)
    findings += notes.undeclared(listing, cached) + notes.covered(listing, cached)
    findings += notes.one_patient(root, groups) + notes.flattened(profiles, settings.scale)
    for key, group in list(groups.items()):
        if not stored and (conflict := split_conflict(group)):  # A run has its own split.
            findings.append(conflict)
            for case in groups.pop(key):
                del cached[case.name], profiles[case.name]
                unusable[case.name] = conflict
    checked = Survey(
        root, listing, cached, profiles, groups, findings, unusable, settings.crop_label
    )
    return checked.requiring(reads, optional)
