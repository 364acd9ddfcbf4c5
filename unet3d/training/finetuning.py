"""Start from another model's weights, matching its channels by name, and freeze some of them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from unet3d.models.network import ChannelAxes, Network
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.structs import AFFINE, AUGMENTATION, Channels

# The channel names along each of a tensor's first axes. None is an axis that holds no channels.
Names = tuple[list[str] | None, ...]
# A source that fills less of the network is another architecture, in which a few names and sizes
# happen to agree.
_MIN_FRACTION_KEPT = 0.5


@dataclass(frozen=True)
class Source:
    """The pretrained weights to start from.

    A bare file of weights does not record its channels, so `channels` lists candidates to try.
    """

    path: Path
    weights: dict[str, Tensor]
    channels: Sequence[Channels]
    is_described: bool  # Whether its architecture is known, and so has been adopted.
    class_name: str | None = None  # As its config.json gives it.


def _has_sizes(tensor: Tensor, names: Names) -> bool:
    """Return whether each named axis of the tensor has one entry per name."""
    for axis_names, size in zip(names, tensor.shape, strict=False):
        if axis_names is not None and len(axis_names) != size:
            return False
    return True


def _reorder_channels(weight: Tensor, old_names: Names, new_names: Names) -> Tensor:
    """Rearrange a weight from the old channels to the new ones, matching them by name.

    A new channel gets zeros, so that the network begins by ignoring it.
    """
    for axis, (old, new) in enumerate(zip(old_names, new_names, strict=True)):
        if old is None or new is None:
            continue
        old_indices = {name.casefold(): index for index, name in enumerate(old)}
        index_of_zeros = len(old)
        indices = [old_indices.get(name.casefold(), index_of_zeros) for name in new]
        padded = torch.cat([weight, torch.zeros_like(weight.narrow(axis, 0, 1))], axis)
        weight = padded.index_select(axis, torch.tensor(indices))
    return weight


def _display_names(channels: Channels) -> dict[str, str]:
    """Return the channel names to show to the user, keyed by their case-folded form.

    The number that a space adds is removed, so "volume/3" is shown as "volume".
    """
    names = [re.sub(r"/\w+$", "", name) for name in (*channels.inputs, *channels.predicted)]
    for name in channels.vector:
        names.append("augmentation" if name in AUGMENTATION + AFFINE else name)
    return {name.casefold(): name for name in names}


def _mismatch_error(source: Source, network: Network) -> InputError:
    found = {name: tuple(tensor.shape) for name, tensor in source.weights.items()}
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    differences = [
        f"{name}: {found.get(name, 'absent')} in the file, {expected.get(name, 'absent')} here"
        for name in expected | found
        if found.get(name) != expected.get(name)
    ]
    fix = "Give its run folder or exported model, which says what it is, or repeat its settings"
    if source.class_name:
        fix = (
            f"It is described as a {source.class_name}, and this run trains a "
            f"{type(network).__name__}. Weights carry over only within one architecture"
        )
    listed = bullet_list(differences, 6)
    return InputError(f"train.init_from: {source.path} holds another model:\n{listed}\n{fix}.")


def _fraction_kept(network: Network, kept: Collection[str], resized: Collection[str]) -> float:
    """Return the fraction of the values in the network's hidden layers that the source provides.

    The input and output layers do not count, since they may start afresh when the channels change.
    """
    excluded = {*network.boundary_parameters(), *resized}
    sizes = {}
    for name, parameter in network.named_parameters():
        if name not in excluded:
            sizes[name] = parameter.numel()
    if not sizes:
        return 1.0 if kept else 0.0
    return sum(size for name, size in sizes.items() if name in kept) / sum(sizes.values())


def _source_channels(network: Network, source: Source) -> tuple[Channels, ChannelAxes]:
    """Return the first of the source's candidate channels that fits its weights, with its axes."""
    for candidate in source.channels:
        all_axes = network.channel_axes(candidate)
        axes = {name: names for name, names in all_axes.items() if name in source.weights}
        if all(_has_sizes(source.weights[name], names) for name, names in axes.items()):
            return candidate, axes
    raise _mismatch_error(source, network)


def _layers_without_channels(network: Network, source: Source) -> set[str]:
    """Return the top-level layers that the source may lack because it had no channels for them."""
    layers = set()
    for candidate in source.channels:
        for name, names in network.channel_axes(candidate).items():
            if [] in names:
                layers.add(name.split(".")[0])
    return layers


def initialise(network: Network, channels: Channels, source: Source) -> list[str]:
    """Load the source's weights that match by name. Return sentences that say what changed."""
    current = network.state_dict()
    weights = dict(source.weights)
    old_channels, old_axes = _source_channels(network, source)
    new_axes = network.channel_axes(channels)
    had_no_channels = _layers_without_channels(network, source)
    for name, names in new_axes.items():
        if name in current and name in weights:
            weights[name] = _reorder_channels(weights[name], old_axes[name], names)
        elif name in current and name.split(".")[0] in had_no_channels:
            weights[name] = current[name] * 0
        elif [] in names:  # The layer has lost all its channels.
            weights.pop(name, None)

    kept = {}
    for name, tensor in weights.items():
        if name in current and tensor.shape == current[name].shape:
            kept[name] = tensor
    if old_channels != channels and not new_axes:
        # The network does not say where its channels are, so these layers start afresh.
        for name in network.boundary_parameters():
            kept.pop(name, None)
    matches_fully = kept.keys() == current.keys() == weights.keys()
    matches_mostly = (
        source.is_described and _fraction_kept(network, kept, new_axes) >= _MIN_FRACTION_KEPT
    )
    if not (matches_fully or matches_mostly):
        raise _mismatch_error(source, network)
    network.load_state_dict(kept, strict=False)

    old = _display_names(old_channels)
    new = _display_names(channels)
    changes: dict[str, list[str]] = {}
    if new_axes and old != new:
        changes["Channels kept"] = [new[key] for key in new if key in old]
    changes["Channels that start afresh"] = [new[key] for key in new if key not in old]
    changes["Channels dropped"] = [old[key] for key in old if key not in new]
    changes["Weights that start afresh"] = [name for name in current if name not in kept]
    changes["Weights dropped"] = [name for name in weights if name not in current]
    sentences = []
    for heading, changed in changes.items():
        if listed := ", ".join(changed):
            sentences.append(f"{heading}: {listed}.")
    return sentences


def freeze(
    network: Network, parts: Sequence[str], channels: Channels, unused: Collection[str] = ()
) -> None:
    """Stop training the network's `parts`, which are names such as "down_blocks" or "up_blocks.0".

    `unused` names the channels that this run does not use, whose weights may stay at zero.
    """
    parameters = dict(network.named_parameters())
    for part in parts:
        chosen = [name for name in parameters if name == part or name.startswith(f"{part}.")]
        if not chosen:
            known = ", ".join(name for name, _ in network.named_children())
            raise InputError(f"train.freeze: the model has no part {part!r}. It has {known}.")
        for name in chosen:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("train.freeze leaves nothing to train. Remove a part from it.")
    _require_no_blocked_channel(network, channels, unused)


def _require_no_blocked_channel(
    network: Network, channels: Channels, unused: Collection[str]
) -> None:
    """Raise an error if a channel must pass through weights that are frozen at zero."""
    parameters = dict(network.named_parameters())
    seen = set(unused)  # A channel's main path is the first that the network declares.
    for name, axes in network.channel_axes(channels).items():
        if name not in parameters:
            continue
        weight = parameters[name]
        for axis, names in enumerate(axes):
            for index, channel in enumerate(names or ()):
                if channel in seen:
                    continue
                seen.add(channel)
                if not weight.requires_grad and not weight.select(axis, index).any():
                    raise InputError(
                        f"train.freeze: the channel {channel!r} must pass through {name}, which is "
                        "still zero for it. Leave that part free."
                    )
