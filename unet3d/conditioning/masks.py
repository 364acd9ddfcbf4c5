"""A scan for a given label map, or a scan and its label map together."""

import torch
from torch import Tensor

from unet3d.conditioning.none import Conditioner
from unet3d.structs import Condition, Shape


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return (indices == torch.arange(count, device=indices.device).view(-1, 1, 1, 1)).float()


class ByMask(Conditioner):
    """The background has a channel too, so an empty mask differs from no mask."""

    needs = ("mask",)

    @property
    def plane_channels(self) -> int:
        return len(self.vocabulary.labels) * self.space.channels_per_plane

    def planes(self, condition: Condition) -> list[Tensor]:
        return [self.space.fold(_one_hot(condition["mask"], len(self.vocabulary.labels)))]

    def label_indices(self, generated: Tensor, condition: Condition, shape: Shape) -> Tensor:
        return condition["mask"]


class Joint(Conditioner):
    @property
    def generated_channels(self) -> int:
        return len(self.vocabulary.labels) * self.space.channels_per_plane

    @property
    def reads(self) -> tuple[str, ...]:
        return ("mask",)

    def generated(self, condition: Condition) -> list[Tensor]:
        return [self.space.fold(2 * _one_hot(condition["mask"], len(self.vocabulary.labels)) - 1)]

    def label_indices(self, generated: Tensor, condition: Condition, shape: Shape) -> Tensor:
        return self.space.unfold(generated, shape).argmax(dim=1, keepdim=True)
