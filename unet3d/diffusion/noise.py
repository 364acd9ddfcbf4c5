"""Noise for a batch, with one generator a volume so that batching changes no draw."""

from collections.abc import Sequence

import torch
from torch import Tensor


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    return torch.stack(
        [
            torch.randn(*shape, generator=generator, device=generator.device)
            for generator in generators
        ]
    )


def draw_uniform(generators: Sequence[torch.Generator]) -> Tensor:
    """Draw one number in [0, 1) for each volume."""
    return torch.cat(
        [torch.rand(1, generator=generator, device=generator.device) for generator in generators]
    )
