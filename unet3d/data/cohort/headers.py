"""Headers that can be read, but not believed."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from unet3d.data.formats.nifti import contradiction
from unet3d.data.formats.volumes import read_scan
from unet3d.data.geometry.grid import is_placeholder
from unet3d.data.preparation.cache import Cache
from unet3d.data.preparation.profile import Profile
from unet3d.structs import Case, Finding


def contradictions(case: Case, trust: str) -> list[Finding]:
    files = [case.image, *case.images.values()]
    return [found for file in dict.fromkeys(files) if (found := contradiction(file, trust))]


def _has_placeholder(case: Case, trust: str) -> bool:
    return is_placeholder(read_scan(case, trust).affine)


def placeholders(
    cases: Sequence[Case], profiles: Mapping[str, Profile], cache: Cache, trust: str
) -> dict[str, Finding]:
    """Find the scans with a bare array's header, unless voxels of 1 mm are this cohort's own."""
    unit = {name for name, each in profiles.items() if np.allclose(each.spacing, 1, atol=1e-5)}
    if not (others := [each.spacing for name, each in profiles.items() if name not in unit]):
        return {}
    bare = [
        case
        for case in cases
        if case.name in unit and not case.slices
        if cache.remember([case.image], "placeholder", partial(_has_placeholder, case, trust))
    ]
    if len(unit) - len(bare) >= len(others):
        return {}
    usual = " x ".join(f"{each:.3g}" for each in np.median(others, axis=0)[::-1])
    found = (
        "has a placeholder for a header, with voxels of 1 mm at the origin, where the other scans "
        f"have about {usual} mm"
    )
    fix = "Restore its spacing and orientation. If they are right, set data.trust=sform"
    return {
        case.name: Finding("lost-geometry", str(case.image), found, fix, fatal=trust == "auto")
        for case in bare
    }
