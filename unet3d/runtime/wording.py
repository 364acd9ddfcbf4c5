"""Counts and lists, as a sentence has them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(words: Sequence[str]) -> str:
    """Join one word or more, as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
