"""Guidance: push a prediction away from a worse one, whose errors are the same but larger."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioning
from unet3d.diffusion.denoiser import Denoiser, NetworkCall

# A CPU cannot recover from a lack of memory, and gains from a doubled batch only on small volumes.
_SMALL_ON_A_CPU = 2**17


@dataclass
class GuidedNetwork:
    """A network's prediction with classifier-free guidance and autoguidance.

    A weight of 1 turns that kind of guidance off, and saves its extra pass.
    """

    denoiser: Denoiser
    network: NetworkCall
    guidance: float = 1.0
    guide: NetworkCall | None = None  # The same network, from earlier in its training.
    autoguidance: float = 1.0
    _fits_one_batch: bool = True

    def __call__(self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning) -> Tensor:
        call = self.denoiser.call
        if self.guidance == 1:
            guided = conditional = call(self.network, noisy, timestep, conditioning)
        else:  # Classifier-free guidance (Ho and Salimans, 2022).
            conditional, unconditional = self._with_and_without(noisy, timestep, conditioning)
            guided = unconditional + self.guidance * (conditional - unconditional)
        if self.guide is not None and self.autoguidance != 1:  # Karras et al. (2024), equation 3.
            push = conditional - call(self.guide, noisy, timestep, conditioning)
            push[:, noisy.shape[1] :] = 0  # A label head's output is not being sampled.
            guided = guided + (self.autoguidance - 1) * push
        return guided

    def _with_and_without(
        self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning
    ) -> tuple[Tensor, ...]:
        """Predict with and without the condition, in one pass if memory allows."""
        call, dropped = self.denoiser.call, conditioning.keeping(noisy.new_zeros(1))
        if self._fits_one_batch and (not noisy.is_cpu or noisy.numel() <= _SMALL_ON_A_CPU):
            try:
                both = call(self.network, torch.cat([noisy] * 2), timestep, conditioning + dropped)
                return both.chunk(2)
            except torch.OutOfMemoryError:
                self._fits_one_batch = False
        return tuple(call(self.network, noisy, timestep, each) for each in (conditioning, dropped))
