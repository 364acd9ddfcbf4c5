"""Image-to-image translation, as from MR to CT of the same patient (Saharia et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.conditions.masks import one_hot
from unet3d.diffusion.spaces.base import Space
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, SOURCE, Channels, Kind, Tensors


class ByImage(Conditioner):
    """The source image joins the network's input. With `with_mask`, so does a label map."""

    hint_names: Sequence[str] = ()

    def __init__(self, with_mask: bool = False) -> None:
        if not isinstance(with_mask, bool):
            raise InputError(f"condition.with_mask is {with_mask!r}. Use true or false.")
        self.masks = {MASK: Kind.LABEL_MAP} if with_mask else {}
        self.reads = {SOURCE: Kind.IMAGE, **self.masks}

    @property
    def needs(self) -> Sequence[str]:
        return (SOURCE, *self.masks)

    def source(self, inputs: Tensors) -> Tensor:
        """Return the source image on the scan's grid."""
        return inputs[SOURCE]

    def hints(self, source: Tensor, inputs: Tensors) -> list[Tensor]:
        """Return extra input images computed from the source, one for each of `hint_names`."""
        return []

    def channel_names(self, space: Space) -> Channels:
        labels = [f"mask {name}" for name in self.vocabulary.labels] if self.masks else []
        folded = space.folded_names([*self.hint_names, *labels])
        return Channels(spatial=[*space.encoded_names(SOURCE), *folded])

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        source = self.source(inputs)
        maps = self.hints(source, inputs)
        if self.masks:
            maps = [*maps, one_hot(inputs[MASK], self.vocabulary)]
        folded = [space.fold(torch.cat(maps, dim=1))] if maps else []
        return Conditioning(spatial=torch.cat([space.encode(source), *folded], dim=1))
