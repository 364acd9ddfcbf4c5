"""What is worth a word about a whole cohort, though each of its cases can be used."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unet3d.data.intensity import FEWEST_LEVELS, IntensityScale
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.preparation.profile import PERCENTILES, Profile
from unet3d.structs import Case, Finding


def undeclared(listing: Listing, cached: Mapping[str, CachedCase]) -> list[Finding]:
    strange = {
        case.mask: own
        for case in listing.cases
        if listing.declared and case.name in cached
        if (own := set(cached[case.name].label_values) - listing.declared)
    }
    values = ", ".join(map(str, sorted({value for own in strange.values() for value in own})))
    found = f"holds labels that dataset.json does not declare: {values}"
    fix = "Each is learnt as a label of its own. Declare it, or merge it with data.label_names"
    return note("undeclared-label", [*strange], found, fix, shown=5)


def covered(listing: Listing, cached: Mapping[str, CachedCase]) -> list[Finding]:
    lost = [
        f"{label} in {case.name}"
        for case in listing.cases
        if case.structures and case.name in cached
        for label, value in listing.labels.items()
        if value in case.structures.values and value not in cached[case.name].label_values
    ]
    found = "has no voxel: it is empty, too small, or covered by other structures"
    return note("missing-structure", lost, found, "Choose and order them with data.labels", shown=5)


def one_patient(root: Path, groups: Mapping[str, list[Case]]) -> list[Finding]:
    """Warn if all scans belong to one patient, as when an anonymiser gave everybody one ID."""
    folders = {case.image for own in groups.values() for case in own if case.slices}
    if len(groups) > 1 or len(folders) < 2 or not root.is_dir():
        return []
    found = f"holds only scans of {next(iter(groups))}, so none can be held out"
    fix = "If they are of several people, name those in a manifest's patient column"
    return note("one-patient", [root], found, fix)


def flattened(profiles: Mapping[str, Profile], scale: IntensityScale) -> list[Finding]:
    """Scans that the window clips, or that rounding leaves, at a few values."""
    (low, high), is_relative = scale.window, not scale.modality.is_absolute
    least, flat = min(FEWEST_LEVELS / 2, (high - low) / FEWEST_LEVELS), []
    # A blank background can fill most of an MR, and hide from its percentiles that all else clips.
    clips_body = is_relative and high < 5 * scale.modality.body_above
    for name, profile in profiles.items():
        inside = np.clip(profile.percentiles, low, high)
        if np.ptp(inside) < least or inside[PERCENTILES.index(25)] == high or clips_body:
            flat.append(name)
    found = f"keeps only a few values within data.window, {low:g} to {high:g}, and so will samples"
    fix = "Say mr or pet in data.modality if it is no CT, or choose a window that fits its values"
    if is_relative:
        fix = "The window is in RU, where a scan spans about 0 to 1000. Leave data.window out"
    return note("few-values", flat, found, fix, shown=3)
