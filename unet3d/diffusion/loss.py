"""How a prediction is judged. examples/loss/ shows a loss with a second term."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from unet3d.diffusion.conditions.base import Conditioning
from unet3d.diffusion.process import ForwardProcess
from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import instantiate
from unet3d.structs import Tensors


@dataclass(frozen=True)
class NoisedBatch:
    """One step's random draws. The tensors are (batch, channel, depth, height, width).

    They lie in the run's space. The first `volume_channels` are the images', and any others are
    generated with them, as a label map's are.
    """

    clean: Tensor  # x_0. For a condition with a first guess, this is the residual.
    noisy: Tensor  # x_t
    target: Tensor  # What the network should predict.
    timesteps: Tensor
    process: ForwardProcess
    conditioning: Conditioning
    volume_channels: int
    inputs: Tensors  # What the condition reads, by name.
    valid: Tensor | None = None  # Where the target is known. None is everywhere.

    def denoised(self, prediction: Tensor) -> Tensor:
        """Return the x_0 that a prediction stands for, unclipped, to compare with `clean`."""
        return self.process.clean_estimate(prediction, self.noisy)


class Loss(ABC):
    @abstractmethod
    def __call__(self, prediction: Tensor, noised: NoisedBatch) -> dict[str, Tensor]:
        """Return the same named terms at every call, each with one value for each volume.

        The step adds them up, and logs each apart.
        """


class SquaredError(Loss):
    """The mean squared error of the prediction: Ho et al. (2020), equation 14."""

    def __call__(self, prediction: Tensor, noised: NoisedBatch) -> dict[str, Tensor]:
        squares = (prediction - noised.target).square()
        volume, labels = squares.tensor_split([noised.volume_channels], dim=1)
        # The volume weighs as much as all the labels that are generated with it.
        errors = {"volume": volume, "labels": labels} if labels.numel() else {"volume": volume}
        return {name: error.flatten(1).mean(1) / len(errors) for name, error in errors.items()}


def make_loss(settings: dict[str, Any]) -> Loss:
    loss = instantiate("loss", settings, Loss)
    held = [loss, *vars(loss).values()]
    tensors = [each for each in held if isinstance(each, Tensor)]
    for module in held:
        if isinstance(module, nn.Module):
            tensors += module.parameters()
    if any(tensor.requires_grad for tensor in tensors):
        raise InputError(
            f"loss._target_: {type(loss).__name__} has parameters, which nothing would train or "
            "save. Freeze them with requires_grad_(False)."
        )
    return loss
