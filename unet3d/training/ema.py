"""The moving average of the weights, which is what gets validated, previewed and exported."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def update_average(
    averages: Sequence[Tensor], weights: Sequence[Tensor], step: int, decay: float
) -> None:
    # Early on the decay is lower, so that a short run forgets its random start.
    torch._foreach_lerp_(list(averages), list(weights), 1 - min(decay, step / (step + 9)))
