"""Diffusion on what a first guess lacks, rather than on the whole volume (Whang et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Residual:
    """The model learns x_0 = gain * (clean - guess). Without a guess, x_0 is the clean volume.

    The difference is small, so `gain` lifts it above the noise.
    """

    guess: Tensor | None = None  # The scan's channels, in the run's space.
    gain: float | Tensor = 1.0

    def of(self, clean: Tensor) -> Tensor:
        """Return x_0 for a clean volume."""
        if self.guess is None:
            return clean
        scan, rest = clean.tensor_split([self.guess.shape[1]], dim=1)
        return torch.cat([(scan - self.guess) * self.gain, rest], dim=1)

    def added(self, residual: Tensor) -> Tensor:
        """Return the clean volume for x_0."""
        if self.guess is None:
            return residual
        scan, rest = residual.tensor_split([self.guess.shape[1]], dim=1)
        return torch.cat([scan / self.gain + self.guess, rest], dim=1)
