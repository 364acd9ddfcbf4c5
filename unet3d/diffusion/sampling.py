"""The reverse process: from noise to a clean volume, still in the run's space."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.samplers import Sampler
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.devices import send
from unet3d.runtime.errors import DivergenceError
from unet3d.structs import Tensors

# Takes a step's index, its timestep, x_t and the clean estimate. Returns the last two, changed.
Edit = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class OverflowCheck:
    """Finds predictions that are not finite, which clipping would hide.

    Reading a result makes the host wait for the GPU, so on a GPU it is read only at the end.
    """

    def __init__(self) -> None:
        self._timesteps: list[Tensor] = []  # -1 where all was finite.

    def note(self, prediction: Tensor, timestep: Tensor) -> None:
        timestep = timestep.to(prediction.device).reshape(())
        self._timesteps.append(timestep.masked_fill(prediction.isfinite().all(), -1))
        if prediction.is_cpu:
            self.require_finite()

    def require_finite(self) -> None:
        timestep = int(torch.stack(self._timesteps).max())
        self._timesteps = self._timesteps[-1:]
        if timestep >= 0:
            raise DivergenceError(
                f"The model's output is not finite at timestep {timestep}. If it runs in fp16, try "
                "fp32; otherwise its weights have diverged."
            )


def reverse_process(
    network: GuidedNetwork,
    sampler: Sampler,
    x_t: Tensor,
    inputs: Tensors,
    generators: Sequence[torch.Generator],
    on_step: OnProgress = no_progress,
    edits: Sequence[Edit] = (),
) -> Tensor:
    """Return the last estimate of the clean volume, followed by any auxiliary channels."""
    denoiser, overflows = network.denoiser, OverflowCheck()
    conditioning = denoiser.conditioning(inputs)
    constrain = denoiser.conditioner.constraint(inputs, denoiser.space)
    for index, timestep in enumerate(send(sampler.timesteps, x_t.device)):
        prediction = network(x_t, timestep, conditioning)
        overflows.note(prediction, timestep)
        clean = constrain(denoiser.estimate(prediction, x_t, timestep, conditioning))
        for edit in edits:
            x_t, clean = edit(index, timestep, x_t, clean)
            clean = constrain(clean.clone())
        on_step()
        if index + 1 < len(sampler.timesteps):
            x_t = sampler.step(index, conditioning.residual.of(clean), x_t, generators)
    overflows.require_finite()
    return torch.cat([clean, prediction[:, x_t.shape[1] :]], dim=1)
