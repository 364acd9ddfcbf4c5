"""The train/validation split."""

from collections.abc import Sequence

from unet3d.runtime.seeding import derive_seed


def held_out(names: Sequence[str], fraction: float, seed: int) -> set[str]:
    """Each name decides its own side by its hash, so added files move no other case.

    The exception is a cohort so small that a side would be empty: one case then changes over.
    """
    draws = {name: derive_seed(seed, "split", name) / 2**63 for name in names}
    order = sorted(draws, key=draws.__getitem__)
    count = sum(draw < fraction for draw in draws.values())
    return set(order[: min(max(count, fraction > 0), len(order) - 1)])
