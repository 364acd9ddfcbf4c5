"""A condition: what the network gets besides the noisy volume. examples/condition/ adds one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.residual import Residual
from unet3d.diffusion.spaces.base import Space
from unet3d.structs import (
    MASK,
    REGION,
    SCAN,
    SOURCE,
    Batch,
    Channels,
    Degradation,
    Kind,
    Shape,
    Tensors,
    Vocabulary,
    Window,
)

Normalise = Callable[[np.ndarray], np.ndarray]  # An intensity scale's, from HU or RU to [-1, 1].


def _concatenated(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else torch.cat([first, second])


@dataclass(frozen=True)
class Conditioning:
    """A condition as the network takes it. All zeros stand for no condition."""

    spatial: Tensor | None = None  # (batch, channel, depth, height, width), in the run's space.
    vector: Tensor | None = None  # (batch, channel)
    # `Denoiser` fills in the rest, and never drops them.
    augmentation: Tensor | None = None  # Each example's augmentation labels.
    box: Tensor | None = None  # Where a patch lies. None is the whole volume.
    residual: Residual = field(default_factory=Residual)

    def keeping(self, kept: Tensor) -> "Conditioning":
        """Keep the condition of the volumes for which `kept` is 1, and zero that of the others."""
        spatial, vector = (
            None if tensor is None else tensor * kept.view(-1, *[1] * (tensor.ndim - 1))
            for tensor in (self.spatial, self.vector)
        )
        return replace(self, spatial=spatial, vector=vector)

    def __add__(self, other: "Conditioning") -> "Conditioning":
        """Join the network's inputs for two batches, so that one pass serves both."""
        return Conditioning(
            _concatenated(self.spatial, other.spatial),
            _concatenated(self.vector, other.vector),
            _concatenated(self.augmentation, other.augmentation),
            _concatenated(self.box, other.box),
        )

    def whole_vector(self, like: Tensor, length: int) -> Tensor:
        """Return the augmentation labels, which are zero when sampling, and then `vector`."""
        vector = like.new_zeros(len(like), length)
        if self.augmentation is not None and length:
            vector[:, : self.augmentation.shape[1]] = self.augmentation
        if self.vector is not None:
            vector[:, length - self.vector.shape[1] :] = self.vector
        return vector


class Conditioner:
    """The base class, which is no condition at all.

    A subclass sets `reads`, and overrides `channel_names` and `encode`. Its constructor's arguments
    come from the keys of the same names in the config's `condition` section.

    The condition says what its inputs are, and everything else follows: how they are read from
    files, checked and put on the grid, in training, sampling and evaluation alike.
    """

    # What training needs of each case, by the name of its column in the manifest.
    reads: Mapping[str, Kind] = {}
    needs_every_mask = True  # If not, `inputs["labelled"]` says which volumes have one.
    reads_voxels = False  # If not, `batch.voxels` is empty when training on cached latents.
    # The trainer sets these before it asks for the channels.
    vocabulary = Vocabulary()
    window: Window = (-1000, 1000)
    fitted: Any = None

    def __init_subclass__(cls) -> None:
        if "draw" in vars(cls) and "reads_voxels" not in vars(cls):
            cls.reads_voxels = True

    def fit(self, cases: Sequence[Mapping[str, Any]]) -> Any:
        """Learn from the training cases' classes and numbers, and return plain values.

        They are exported with the model, and are `fitted` from then on.
        """

    def channel_names(self, space: Space) -> Channels:
        """Name each channel that `encode` and `generated` return."""
        return Channels()

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        """Turn the inputs into the network's channels.

        `inputs` holds a batch of each name in `needs`. Its images are on the voxel grid.
        """
        return Conditioning()

    @property
    def needs(self) -> Sequence[str]:
        """The inputs that sampling must be given. A subclass adds those that its `draw` makes."""
        return tuple(self.reads)

    def kind_of(self, name: str) -> Kind:
        """Say how an input is read. One that is not in `reads` is an image, or else a mask."""
        default = Kind.LABEL_MAP if name in (MASK, REGION) else Kind.IMAGE
        return Kind(self.reads.get(name, default))

    @property
    def follows_images(self) -> bool:
        """Whether each sample is made for a given mask or image."""
        return any(self.kind_of(name).is_spatial for name in self.needs)

    @property
    def translates_images(self) -> bool:
        """Whether it does image-to-image translation, so that each sample has a true answer."""
        return SOURCE in self.needs

    @property
    def source_degradation(self) -> Degradation | None:
        """How its source differs from its scan, if it restores scans.

        The result then keeps the source's own axes and units.
        """
        return None

    @property
    def generates_whole_scans(self) -> bool:
        """Whether it learns what scans look like, and does not complete or translate one."""
        return not (self.translates_images or SCAN in self.needs)

    def draw(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        """Return the inputs that go with these real scans. They may be drawn at random."""
        return batch.inputs

    def draw_for_sampling(self, batch: Batch, generators: Sequence[torch.Generator]) -> Tensors:
        """Return only those of `draw`'s inputs that sampling takes, for previews and evaluation."""
        drawn = self.draw(batch, generators)
        return {name: drawn[name] for name in self.needs if name in drawn}

    def residual(self, inputs: Tensors, space: Space) -> Residual:
        """Return a first guess at the volume. The model then learns only what the guess lacks."""
        return Residual()

    def generated(self, inputs: Tensors, space: Space) -> list[Tensor]:
        """Return any extra channels that are noised and denoised with the volume."""
        return []

    def loss(self, predicted: Tensor, inputs: Tensors, space: Space) -> dict[str, Tensor]:
        """Return named loss terms for the channels that it lists as `Channels.predicted`."""
        return {}

    @property
    def gives_labels(self) -> bool:
        return MASK in self.needs

    def label_map(self, generated: Tensor, inputs: Tensors, space: Space, shape: Shape) -> Tensor:
        """Return a sample's labels as indices into the vocabulary, if it `gives_labels`."""
        return inputs[MASK]

    def constraint(self, inputs: Tensors, space: Space) -> Callable[[Tensor], Tensor]:
        """Return a function that corrects each estimate of the clean volume while sampling.

        This one inpaints: outside the region, it puts the given scan back.
        """
        if REGION not in inputs:
            return lambda clean: clean
        known = space.encode(inputs[SCAN])
        free = F.max_pool3d(inputs[REGION].float(), list(space.factors), ceil_mode=True).bool()

        def put_back(clean: Tensor) -> Tensor:
            clean[:, : space.channels] = torch.where(free, clean[:, : space.channels], known)
            return clean

        return put_back

    def finish(self, voxels: Tensor, inputs: Tensors) -> Tensor:
        """Correct the decoded sample, whose voxels are in [-1, 1]."""
        return voxels
