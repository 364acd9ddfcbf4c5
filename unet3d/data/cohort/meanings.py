"""What the values of label maps mean, where the masks of one cohort spell that differently."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from unet3d.data.cohort.stored import digest_without_mask
from unet3d.data.formats.nifti import label_table
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.vocabulary import distinct_names
from unet3d.structs import MASK, Case, Finding

_WHITE = {255, 65535}  # What a picture editor, or a cast to the full range, makes of 1.
_MOST_PLAUSIBLE = 200  # Of the 255 labels that a byte can hold.


def with_merged(case: Case, changes: Mapping[int, int]) -> Case:
    """Change the values of a case's label map, after any changes that it already has."""
    merged = dict(changes) | {value: changes.get(new, new) for value, new in case.merged}
    return replace(case, merged=tuple(pair for pair in merged.items() if pair[0] != pair[1]))


def name_from_headers(listing: Listing) -> None:
    """Take the labels' names from the masks, and renumber those that differ from the commonest."""
    tables = [(*label_table(case.mask).items(),) if case.mask else () for case in listing.cases]
    values: dict[str, int] = {}
    for table, _ in Counter(tables).most_common():
        for value, name in table:
            is_taken = value in values.values()
            values.setdefault(name, max(values.values()) + 1 if is_taken else value)
    for at, table in enumerate(tables):
        listing.cases[at] = with_merged(listing.cases[at], {v: values[name] for v, name in table})
    listing.labels = distinct_names(sorted(values.items(), key=lambda label: label[1]))
    listing.structures = list(listing.labels) or None


def _labels_in(cached: Mapping[str, CachedCase]) -> dict[str, frozenset[int]]:
    held = {name: frozenset(case.label_values) - {0} for name, case in cached.items()}
    return {name: values for name, values in held.items() if values}


def white_masks(listing: Listing, cached: Mapping[str, CachedCase]) -> dict[str, dict[int, int]]:
    """Return how to renumber the masks that are 255 where a cohort's only label is another."""
    held, named = _labels_in(cached), set(listing.labels.values()) - {0}
    white = {
        name: max(own) for name, own in held.items() if len(own) == 1 and own <= _WHITE - named
    }
    others = named.union(*(own for name, own in held.items() if name not in white))
    return {name: {value: min(others)} for name, value in white.items()} if len(others) == 1 else {}


def odd_masks(listing: Listing, cached: Mapping[str, CachedCase]) -> list[Finding]:
    """Where nothing names the labels, find masks whose values are unlike those of the rest."""
    held, masks = _labels_in(cached), {case.name: case.mask for case in listing.cases}
    if listing.labels or not held:
        return []
    blurred = [masks[name] for name, own in held.items() if len(own) > _MOST_PLAUSIBLE]
    found, fix = "has hundreds of labels, as a mask gets when it is interpolated", "Threshold it"
    findings = note("bad-label", blurred, found, fix, shown=5)
    ((usual, _),) = Counter(held.values()).most_common(1)
    odd = {name: own for name, own in held.items() if own.isdisjoint(usual)}
    found = f"holds {sorted(set().union(*odd.values()))[:8]}, and most masks {sorted(usual)[:8]}"
    fix = "Each is learnt as a label of its own. If they mean the same, use data.label_names"
    return findings + note("bad-label", [masks[name] for name in odd], found, fix, shown=5)


def partial_mask(case: Case, is_needed: bool) -> Finding:
    """A generator would learn that an organ may be background, or draw `ignore` as an organ."""
    found = "leaves voxels unannotated, by nnU-Net's label ignore"
    fix = "If those are background, set 'data.label_names={background:[ignore]}'"
    if is_needed:
        found += ", and this model learns from whole label maps"
        fix += ". Or use condition=none, or condition.label_head=true if some masks are whole"
    else:
        found += ", so a generator learns from its scan alone"
    return Finding("partial-mask", str(case.mask), found, fix, fatal=is_needed)


def without_mask(case: CachedCase) -> CachedCase:
    images = {name: path for name, path in case.images.items() if name != MASK}
    digest = digest_without_mask(case.digest)
    return replace(case, images=images, label_values=[], digest=digest)
