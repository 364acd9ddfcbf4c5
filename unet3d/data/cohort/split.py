"""The train/validation split. Scans of one patient, and duplicates, stay on one side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from unet3d.runtime.seeding import derive_seed
from unet3d.structs import Case, Finding

_FEW_MASKS, _FEW_PATIENTS = 5, 30


def _identity(case: Case) -> str:
    return f"patient {case.patient}" if case.patient else f"scan {case.name}"


def group_cases(cases: Sequence[Case], copies: Iterable[tuple[str, str]]) -> dict[str, list[Case]]:
    """The cases that belong together, each group under the first of its identities."""
    identities = {case.name: _identity(case) for case in cases}
    linked = DisjointSet(identities.values())
    for first, second in copies:
        linked.merge(identities[first], identities[second])
    groups = defaultdict(list)
    for case in cases:
        groups[min(linked.subset(identities[case.name]))].append(case)
    return groups


def split_conflict(group: Sequence[Case]) -> Finding | None:
    if len({case.split for case in group} - {None}) < 2:
        return None
    found = "are one patient or one scan, on different sides of the split"
    subject = ", ".join(f"{case.name} ({case.split})" for case in group if case.split)
    return Finding("split-conflict", subject, found, "Put them on one side, or remove one")


def _fixed_side(group: Sequence[Case], inherited: Mapping[str, str]) -> str:
    """The manifest's, or else the inherited one. Of two, "training" sorts first."""
    earlier = min((inherited[case.name] for case in group if case.name in inherited), default="")
    return next((case.split for case in group if case.split), earlier)


def _with_scarce_masks(groups: Mapping[str, Sequence[Case]]) -> set[str]:
    """The labelled groups, where they are so few that the labels cannot spare one."""
    labelled = {key for key, group in groups.items() if any(case.mask for case in group)}
    return labelled if len(labelled) <= min(_FEW_MASKS, len(groups) / 2) else set()


def assign_sides(
    groups: dict[str, list[Case]], fraction: float, seed: int, inherited: Mapping[str, str] = {}
) -> dict[str, str]:
    """Give each case a side. A group's own hash decides, so added files move no other case.

    A small cohort is the exception: neither side is left empty, and no more than `fraction` is held
    out, rounded up. Scarce masks all train. Samples only ever train, so one that belongs with
    held-out scans gets no side.
    """
    real = {key: g for key, g in groups.items() if not all(c.origin.is_generated for c in g)}
    sides = {key: _fixed_side(group, inherited) for key, group in real.items()}
    draws = {key: derive_seed(seed, "split", key) / 2**63 for key in real if not sides[key]}
    for key in draws.keys() & _with_scarce_masks(real):
        draws[key] += 1  # They come last, and are above any fraction.
    order = sorted(draws, key=draws.__getitem__)
    fewest = fraction > 0 and "validation" not in sides.values()
    most = len(order) - ("training" not in sides.values())
    if len(real) <= _FEW_PATIENTS:
        most = min(most, math.ceil(fraction * len(real)))
    count = min(max(sum(draw < fraction for draw in draws.values()), fewest), most)
    for index, key in enumerate(order):
        sides[key] = "validation" if index < count else "training"
    for key in groups.keys() - real.keys():
        sides[key] = _fixed_side(groups[key], {}) or "training"
    return {
        case.name: sides[key]
        for key, group in groups.items()
        for case in group
        if sides[key] == "training" or not case.origin.is_generated
    }
