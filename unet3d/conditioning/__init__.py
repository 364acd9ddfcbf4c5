"""What the model is told besides the noisy volume."""

from typing import Protocol

from torch import Tensor

from unet3d.conditioning.none import Unconditional
from unet3d.structs import Condition


class Conditioner(Protocol):
    extra_channels: int

    def model_input(self, noisy: Tensor, condition: Condition) -> Tensor: ...


CONDITIONERS: dict[str, type[Conditioner]] = {"none": Unconditional}
