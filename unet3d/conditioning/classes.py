"""One class for the whole scan, such as a contrast phase or a diagnosis."""

import torch.nn.functional as F
from torch import Tensor

from unet3d.conditioning.none import Conditioner
from unet3d.structs import Condition


class ByClass(Conditioner):
    needs = ("class",)

    @property
    def vector_length(self) -> int:
        return len(self.vocabulary.classes)

    def vector(self, condition: Condition) -> list[Tensor]:
        return [F.one_hot(condition["class"], self.vector_length).float()]
