"""Patches: where one lies in the volume, and a whole volume's prediction from many."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

POSITIONS = ("position/depth", "position/height", "position/width")
_OVERLAP = 0.25  # At least, as a share of a patch's side.


def positions(box: Tensor | None, like: Tensor) -> Tensor:
    """Return three channels that give each position's coordinates, from -1 to 1 over the volume.

    `box` holds each patch's corners, as (batch, low or high, axis). None is the whole volume.
    """
    if box is None:
        box = torch.linspace(-1, 1, 2, device=like.device)[:, None].expand(len(like), 2, 3)
    axes = [(torch.arange(size, device=box.device) + 0.5) / size for size in like.shape[2:]]
    shares = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    low, high = box[..., None, None, None].unbind(1)
    return low + shares * (high - low)


def patch_spans(size: int, side: int) -> list[slice]:
    """Return evenly spread, overlapping spans of `side` positions that cover `size`."""
    gaps = math.ceil((size - side) / (side * (1 - _OVERLAP)))
    starts = {round(index * (size - side) / max(gaps, 1)) for index in range(gaps + 1)}
    return [slice(start, start + side) for start in sorted(starts)]


def sliding_window(
    predict: Callable[[Any], Tensor], like: Tensor, patch: Sequence[int], channels: int
) -> Tensor:
    """Blend the predictions for overlapping patches. Each fades to nothing at its border."""
    # MONAI's inferer spaces its windows unevenly, which would change every stored model's samples.
    fades = [
        torch.sin(math.pi * (torch.arange(side, device=like.device) + 0.5) / side) ** 2
        for side in patch
    ]
    weight = fades[0][:, None, None] * fades[1][:, None] * fades[2]
    total = like.new_zeros(len(like), channels, *like.shape[2:])
    weights = like.new_zeros(like.shape[2:])
    for spans in product(*map(patch_spans, like.shape[2:], patch)):
        index: Any = (..., *spans)
        total[index] += predict(index) * weight
        weights[index] += weight
    return total / weights
