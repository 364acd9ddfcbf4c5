"""The flags of every verb that runs a trained model."""

from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import nn

from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.runtime.devices import capability_of, choose_device, choose_precision
from unet3d.runtime.placement import Placement


@dataclass(frozen=True)
class ModelOptions:
    checkpoint: str | None = None
    seed: int = 0
    steps: int | None = None
    trust_remote_code: bool = False
    device: str = "auto"
    precision: str = "auto"

    @classmethod
    def of(cls, flags: Namespace) -> Self:
        names = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in vars(flags).items() if name in names})

    def hardware(self) -> tuple[torch.device, str]:
        """The device, and the precision to run in."""
        device = choose_device(self.device, Placement())
        return device, choose_precision(self.precision, [capability_of(device)])

    def checked_hardware(self, network: nn.Module | None = None) -> tuple[torch.device, str]:
        """The same, once convolutions like those of `network` have proved to work there."""
        device, precision = self.hardware()
        require_convolutions(device, precision, network, backward=False)
        return device, precision
