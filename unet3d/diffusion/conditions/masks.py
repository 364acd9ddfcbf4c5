"""A scan for a given label map, or a scan and its label map together."""

import torch
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.spaces.base import Space
from unet3d.structs import LABELLED, MASK, Channels, Kind, Shape, Tensors, Vocabulary

_LABEL_WEIGHT = 0.2


def one_hot(indices: Tensor, vocabulary: Vocabulary) -> Tensor:
    labels = torch.arange(len(vocabulary.labels), device=indices.device)
    return (indices == labels.view(-1, 1, 1, 1)).float()


class ByMask(Conditioner):
    """The label map joins the network's input, with one channel for each label.

    The background has a channel too, so that an empty mask differs from no mask.
    """

    reads = {MASK: Kind.LABEL_MAP}

    def channel_names(self, space: Space) -> Channels:
        return Channels(spatial=space.folded_names(f"mask {n}" for n in self.vocabulary.labels))

    def encode(self, inputs: Tensors, space: Space) -> Conditioning:
        return Conditioning(spatial=space.fold(one_hot(inputs[MASK], self.vocabulary)))


class Joint(Conditioner):
    """The label map is noised and denoised with the scan, so each sample comes with labels."""

    reads = {MASK: Kind.LABEL_MAP}
    needs = ()
    gives_labels = True

    def channel_names(self, space: Space) -> Channels:
        return Channels(generated=space.folded_names(f"label {n}" for n in self.vocabulary.labels))

    def generated(self, inputs: Tensors, space: Space) -> list[Tensor]:
        return [space.fold(2 * one_hot(inputs[MASK], self.vocabulary) - 1)]

    def label_map(self, generated: Tensor, inputs: Tensors, space: Space, shape: Shape) -> Tensor:
        return space.unfold(generated, shape).argmax(dim=1, keepdim=True)


class LabelHead(Joint):
    """The network denoises the scan alone, and segments it as it goes.

    So scans without a mask teach it anatomy too. A sample's labels are those of the last step.
    """

    needs_every_mask = False

    def channel_names(self, space: Space) -> Channels:
        return Channels(predicted=super().channel_names(space).generated)

    def generated(self, inputs: Tensors, space: Space) -> list[Tensor]:
        return []

    def loss(self, predicted: Tensor, inputs: Tensors, space: Space) -> dict[str, Tensor]:
        """Return cross-entropy plus a Dice loss, which weighs small and large structures alike."""
        mask = inputs[MASK]
        depth, height, width = mask.shape[2:]
        logits = space.unfold(predicted, (depth, height, width))
        truth = one_hot(mask, self.vocabulary)
        log_probabilities = logits.log_softmax(dim=1)
        entropy = -(truth * log_probabilities).sum(dim=1).flatten(1).mean(1)
        # Dice leaves the background out.
        found = log_probabilities.exp().flatten(2)[:, 1:]
        wanted = truth.flatten(2)[:, 1:]
        dice = (2 * (found * wanted).sum(2) + 1) / ((found + wanted).sum(2) + 1)
        return {"labels": _LABEL_WEIGHT * inputs.get(LABELLED, 1) * (entropy + 1 - dice.mean(1))}
