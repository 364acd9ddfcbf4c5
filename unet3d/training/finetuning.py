"""Start from another model's weights, matching its channels by name, and freeze some of them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from unet3d.models.network import Network
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.structs import AFFINE, AUGMENTATION, Channels

Names = tuple[list[str] | None, ...]  # Along a tensor's first axes.
# Below this, it is another architecture in which a few names and sizes happen to agree.
_LEAST_SHARE_KEPT = 0.5


@dataclass(frozen=True)
class Source:
    """A bare file of weights does not record its channels, so `channels` holds guesses."""

    path: Path
    weights: dict[str, Tensor]
    channels: Sequence[Channels]
    is_described: bool  # Whether its architecture is known, and so has been adopted.
    class_name: str | None = None  # As its config.json gives it.


def _has_sizes(tensor: Tensor, names: Names) -> bool:
    return all(
        axis is None or len(axis) == size for axis, size in zip(names, tensor.shape, strict=False)
    )


def _matched(old: Tensor, old_names: Names, new_names: Names) -> Tensor:
    """A new channel gets zeros, so that the network begins by ignoring it."""
    for axis, (before, after) in enumerate(zip(old_names, new_names, strict=True)):
        if before is not None and after is not None:
            places = {name.casefold(): place for place, name in enumerate(before)}
            chosen = [places.get(name.casefold(), len(before)) for name in after]
            padded = torch.cat([old, torch.zeros_like(old.narrow(axis, 0, 1))], axis)
            old = padded.index_select(axis, torch.tensor(chosen))
    return old


def _plain_names(channels: Channels) -> dict[str, str]:
    """Without the numbers that a space adds."""
    names = (re.sub(r"/\w+$", "", name) for name in (*channels.inputs, *channels.predicted))
    vector = ("augmentation" if name in AUGMENTATION + AFFINE else name for name in channels.vector)
    return {name.casefold(): name for name in (*names, *vector)}


def _another_model(source: Source, network: Network) -> InputError:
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


def _share_kept(network: Network, kept: Collection[str], resized: Collection[str]) -> float:
    """Of the values in the network's trunk. Its ends may start afresh when the channels change."""
    ends = {*network.boundary_parameters(), *resized}
    sizes = {name: each.numel() for name, each in network.named_parameters() if name not in ends}
    if not sizes:
        return float(bool(kept))
    return sum(size for name, size in sizes.items() if name in kept) / sum(sizes.values())


def initialise(network: Network, channels: Channels, source: Source) -> list[str]:
    """Keep what matches by name. Return sentences that say what did not."""
    own, weights = network.state_dict(), dict(source.weights)
    for before in source.channels:
        old_axes = {k: names for k, names in network.channel_axes(before).items() if k in weights}
        if all(_has_sizes(weights[name], names) for name, names in old_axes.items()):
            break
    else:
        raise _another_model(source, network)
    new_axes = network.channel_axes(channels)
    old_layouts = (item for each in source.channels for item in network.channel_axes(each).items())
    had_no_channels = {name.split(".")[0] for name, names in old_layouts if [] in names}
    for name, names in new_axes.items():
        if name in own and name in weights:
            weights[name] = _matched(weights[name], old_axes[name], names)
        elif name in own and name.split(".")[0] in had_no_channels:
            weights[name] = own[name] * 0
        elif [] in names:  # The layer has lost all its channels.
            weights.pop(name, None)
    kept = {k: tensor for k, tensor in weights.items() if k in own and tensor.shape == own[k].shape}
    if before != channels and not new_axes:
        kept = {k: tensor for k, tensor in kept.items() if k not in network.boundary_parameters()}
    is_whole = kept.keys() == own.keys() == weights.keys()
    is_akin = source.is_described and _share_kept(network, kept, new_axes) >= _LEAST_SHARE_KEPT
    if not (is_whole or is_akin):
        raise _another_model(source, network)
    network.load_state_dict(kept, strict=False)

    old, new = _plain_names(before), _plain_names(channels)
    changes: dict[str, Iterable[str]] = {
        "Channels kept": (new[key] for key in new if key in old and new_axes and old != new),
        "Channels that start afresh": (new[key] for key in new if key not in old),
        "Channels dropped": (old[key] for key in old if key not in new),
        "Weights that start afresh": (name for name in own if name not in kept),
        "Weights dropped": (name for name in weights if name not in own),
    }
    return [f"{what}: {text}." for what, names in changes.items() if (text := ", ".join(names))]


def freeze(
    network: Network, parts: Sequence[str], channels: Channels, unused: Collection[str] = ()
) -> None:
    """`parts` are names such as "down_blocks" or "up_blocks.0"."""
    parameters = dict(network.named_parameters())
    for part in parts:
        chosen = [name for name in parameters if f"{name}.".startswith(f"{part}.")]
        if not chosen:
            known = ", ".join(name for name, _ in network.named_children())
            raise InputError(f"train.freeze: the model has no part {part!r}. It has {known}.")
        for name in chosen:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("train.freeze leaves nothing to train. Remove a part from it.")
    seen = set(unused)  # A channel's main path is the first that the network declares.
    for name, axes in network.channel_axes(channels).items():
        for axis, names in enumerate(axes if name in parameters else ()):
            for place, channel in enumerate(names or ()):
                weight = parameters[name]
                if not (
                    channel in seen or weight.requires_grad or weight.select(axis, place).any()
                ):
                    raise InputError(
                        f"train.freeze: the channel {channel!r} must pass through {name}, which is "
                        "still zero for it. Leave that part free."
                    )
                seen.add(channel)
