"""How a network is called and judged: the space and the objective around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unet3d.diffusion.objective import Objective
from unet3d.errors import DivergenceError
from unet3d.spaces import Space
from unet3d.structs import Batch, Condition

# A `UNet3DModel`, or a wrapper of one such as DDP's.
Network = Callable[..., Any]


@dataclass(frozen=True)
class Denoiser:
    space: Space
    objective: Objective

    def clean(self, batch: Batch) -> Tensor:
        """What is noised in training, and what sampling ends with."""
        return self.space.encode(batch.voxels)

    def _predict(
        self, network: Network, noisy: Tensor, timesteps: Tensor, condition: Condition
    ) -> Tensor:
        inputs = noisy * self.objective.path(timesteps, noisy.device).input_scale
        return network(inputs, timesteps, condition.get("augmentation")).sample.float()

    def loss(
        self,
        network: Network,
        batch: Batch,
        generators: Sequence[torch.Generator],
        levels: Tensor | None,
    ) -> Tensor:
        noisy, timesteps, target = self.objective.corrupt(self.clean(batch), generators, levels)
        prediction = self._predict(network, noisy, timesteps, batch.condition)
        return (prediction - target).square().flatten(1).mean(1) * self.objective.weights(timesteps)

    def estimate(
        self, network: Network, noisy: Tensor, timestep: Tensor, condition: Condition
    ) -> Tensor:
        """The clean volume that the network sees in `noisy`, within the window."""
        prediction = self._predict(network, noisy, timestep, condition)
        if not prediction.isfinite().all():  # Clipping would hide an overflow.
            raise DivergenceError(
                f"The model's output is not finite at timestep {int(timestep)}. If it runs in "
                "fp16, try fp32; otherwise its weights have diverged."
            )
        path = self.objective.path(timestep, noisy.device)
        return self.space.clip(path.clean_estimate(prediction, noisy))
