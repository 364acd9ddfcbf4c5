"""Check and cache a whole cohort, in parallel. Training and `unet3d audit` both go through it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from unet3d.data.cohort import headers, meanings, notes
from unet3d.data.cohort.labelling import label_cohort
from unet3d.data.cohort.split import group_cases, split_conflict
from unet3d.data.cohort.stored import StoredSplit
from unet3d.data.findings import UnusableError, by_cause
from unet3d.data.formats.files import stem_of
from unet3d.data.layouts import list_cohort
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.official_split import leave_test_set_out
from unet3d.data.preparation.cache import Cache, CachedCase
from unet3d.data.preparation.masks import crop_label
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.preparation.profile import Profile, duplicates
from unet3d.data.vocabulary import IGNORE, label_named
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
        return by_cause(each for each in self.findings if each.fatal or each.code == "test-set")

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
    if not listing.labels and (stored is None or stored.structures):  # A run keeps its names.
        meanings.name_from_headers(listing)
    label_cohort(listing, settings, stored.structures if stored else None)
    # A label map's values are selected after caching, so the selection stays out of the key.
    return listing, replace(settings, structures=())


def _is_as_begun(name: str, entry: CachedCase, stored: StoredSplit | None) -> bool:
    """Whether a run began with this very mask, which it must then go on reading as it did."""
    digest = stored and (stored.training.get(name) or stored.validation.get(name))
    return bool(digest and digest.startswith(entry.digest))


def _read_cases(
    listing: Listing,
    settings: Preprocessing,
    cache: Cache,
    on_case: Callable[[str], object],
    stored: StoredSplit | None,
) -> dict[str, Outcome]:
    """Read every case, and once more those whose one label the others number differently."""
    outcomes = {c.name: each for c, each in _outcomes(listing.cases, settings, cache, on_case)}
    entries = {name: each[0] for name, each in outcomes.items() if not isinstance(each, Finding)}
    white = meanings.white_masks(listing, entries)
    changed = []
    for at, case in enumerate(listing.cases):
        if case.name in white and not _is_as_begun(case.name, entries[case.name], stored):
            listing.cases[at] = meanings.with_merged(case, white[case.name])
            changed.append(listing.cases[at])
    found = "marks its one label with the largest value of its type, and the other masks do not"
    fix = "It is read as their label"
    listing.findings += note("bad-label", [case.mask for case in changed], found, fix, shown=5)
    return outcomes | {c.name: each for c, each in _outcomes(changed, settings, cache, on_case)}


def _doubts(
    case: Case, outcome: Outcome, placeholder: Finding | None, settings: Preprocessing
) -> list[Finding]:
    """Return the findings about one case, with the likeliest cause of the others first."""
    doubts = [] if settings.is_accepted else headers.contradictions(case, settings.trust)
    doubts += [placeholder] if placeholder else []
    if isinstance(outcome, Finding):
        return [*doubts, outcome]
    warning = Finding(**outcome[0].mask_warning) if outcome[0].mask_warning else None
    if warning and not (warning.fatal and settings.mask_alignment == "world"):
        doubts.append(warning)
    return doubts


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
    partial_masks: bool = False,
) -> Survey:
    """List, check and cache the cases under `root`.

    `on_case` gets each file's name before it is read. A run that resumes passes its `stored` split,
    so that it keeps its labels and all its cases. `whole` adds what training may not need: a test
    set, and every structure in a folder of masks. A mask with nnU-Net's `ignore` label counts only
    with `partial_masks`.
    """
    reads = {**reads, **dict.fromkeys(settings.channels[1:], Kind.IMAGE)}
    listing, settings = list_labelled(
        root, settings, cache, on_case, reads, stored, include_samples, whole
    )
    cropped_to = crop_label(settings.crop, listing.labels, listing.cases)
    settings = replace(settings, crop_label=cropped_to, is_accepted=stored is not None)
    outcomes = _read_cases(listing, settings, cache, on_case, stored)
    cache.drop_stale()
    read = {name: each[1] for name, each in outcomes.items() if not isinstance(each, Finding)}
    bare = {} if stored else headers.placeholders(listing.cases, read, cache, settings.trust)
    ignore = None if partial_masks else label_named(IGNORE, listing.labels) or None
    findings, cached, profiles, unusable = list(listing.findings), {}, {}, {}
    for case in listing.cases:
        outcome = outcomes[case.name]
        doubts = _doubts(case, outcome, bare.get(case.name), settings)
        entry = None if isinstance(outcome, Finding) else outcome[0]
        if entry and ignore in entry.label_values and not _is_as_begun(case.name, entry, stored):
            entry = meanings.without_mask(entry)
            doubts.append(meanings.partial_mask(case, MASK in reads and MASK not in optional))
        if error := next((each for each in doubts if each.fatal), None):
            findings.append(error)
            unusable[case.name] = error
        elif entry:
            findings += doubts
            cached[case.name], profiles[case.name] = entry, read[case.name]

    copies = list(duplicates(profiles))
    for copy, original in copies:
        fix = "Both stay on one side of the split; remove one so that it does not count twice"
        found = f"is the same scan as {original}"
        findings.append(Finding("duplicate", cached[copy].source, found, fix, fatal=False))
    copies += [pair for pair in listing.twins if set(pair) <= cached.keys()]
    groups = group_cases([case for case in listing.cases if case.name in cached], copies)
    findings += notes.undeclared(listing, cached) + notes.covered(listing, cached)
    findings += meanings.odd_masks(listing, cached)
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
