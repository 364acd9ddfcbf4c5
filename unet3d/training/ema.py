"""The moving average of the weights, which is what gets validated, previewed and exported."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, step: int, decay: float) -> None:
    # Early on the decay is lower, so that a short run forgets its random start.
    weight = 1 - min(decay, step / (step + 9))
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), weight)
