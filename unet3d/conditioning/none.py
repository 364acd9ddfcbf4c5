"""No condition: the model sees the noisy volume alone."""

from torch import Tensor

from unet3d.structs import Condition


class Unconditional:
    extra_channels = 0

    def model_input(self, noisy: Tensor, condition: Condition) -> Tensor:
        return noisy
