"""Paint what a guide lacks. The guide is the template, warped to one patient's shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.residual import Residual
from unet3d.diffusion.spaces.base import Space
from unet3d.kinds.atlas.atlas import GUIDE_CHANNELS
from unet3d.runtime.devices import send
from unet3d.structs import MASK, Batch, Channels, Kind, Shape, Tensors

GUIDE, LABELS = "atlas guide", "atlas labels"
STYLE = ("roughness in plane", "roughness across slices", "brightness of peaks")
_STYLE_NOISE = 0.3  # Exact values would tell the network which patient it is shown.


class AtlasGuide(Conditioner):
    """The network learns each scan's difference from its guide, in units of the usual difference.

    Training finds the guides in the cache, and sampling draws them from the atlas.
    """

    needs = ()
    needs_every_mask = False

    def __init__(self, name: str, numbers: Sequence[str] = ()) -> None:
        self.reads = dict.fromkeys(numbers, Kind.NUMBER)
        if name == "joint":
            self.reads[MASK] = Kind.LABEL_MAP

    @property
    def gives_labels(self) -> bool:
        return MASK in self.reads

    def channel_names(self, space: Space) -> Channels:
        return Channels(spatial=list(GUIDE_CHANNELS), vector=list(STYLE))

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        noise = send(draw_noise((len(STYLE),), generators), batch.voxels.device)
        styles = {
            name: batch.inputs[name] + _STYLE_NOISE * each
            for name, each in zip(STYLE, noise.T, strict=True)
        }
        return batch.inputs | styles

    def draw_for_sampling(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        return {}

    def residual(self, inputs: Tensors, space: Space) -> Residual:
        return Residual(inputs[GUIDE][:, :1], 1 / inputs[GUIDE][:, 1:2])

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        guide, deviation, places = inputs[GUIDE].tensor_split([1, 2], dim=1)
        spatial = torch.cat([2 * guide, 6 * deviation, 2 * places], dim=1)  # All then vary alike.
        return Conditioning(spatial, torch.stack([inputs[name] for name in STYLE], dim=1).float())

    def label_map(self, generated: Tensor, inputs: Tensors, space: Space, shape: Shape) -> Tensor:
        return inputs[LABELS]
