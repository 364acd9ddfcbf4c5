"""What the trainer asks of a network. examples/network/ shows one that is not a UNet."""

import copy
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from diffusers.configuration_utils import ConfigMixin
from diffusers.models.modeling_utils import ModelMixin
from diffusers.utils.outputs import BaseOutput
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unet3d.runtime.errors import InputError
from unet3d.runtime.plugins import require_own_class
from unet3d.structs import Channels, Shape

# For each parameter, the names along its first axes. None is an axis that holds no channels.
ChannelAxes = dict[str, tuple[list[str] | None, ...]]


@dataclass
class NetworkOutput(BaseOutput):
    sample: Tensor


class Network(ModelMixin, ConfigMixin, ABC):
    """A denoising network, whose `__init__` is decorated with diffusers' `register_to_config`.

    The trainer passes `in_channels`, `out_channels`, `vector_channels` and the grid's `shape` to
    it, with the keys of the config's `model` section.
    """

    # The names of the classes that are sharded, compiled and checkpointed one block at a time.
    _repeated_blocks: list[str] = []
    has_kernels = False  # Whether it uses the package's Triton kernels.
    tiles_itself = False  # Whether it takes a volume of any size, and needs no sliding window.

    @abstractmethod
    def forward(self, sample: Tensor, timestep: Tensor, vector: Tensor) -> NetworkOutput:
        """Predict the target, as (batch, out_channels, depth, height, width).

        `sample` is (batch, in_channels, depth, height, width), `timestep` is (batch,) and `vector`
        is (batch, vector_channels). Every parameter must take part in every call.
        """

    @abstractmethod
    def input_layers(self) -> list[nn.Module]:
        """The layers that embed the sample, the timestep and the vector."""

    @abstractmethod
    def output_layers(self) -> list[nn.Module]:
        """The layers that give the prediction. Muon leaves both kinds to AdamW."""

    def channel_axes(self, channels: Channels) -> ChannelAxes:
        """Where each channel's weights are, so that fine-tuning can keep them one by one.

        Without this, the input and output layers start afresh whenever the channels change.
        """
        return {}

    # The rest has defaults that suit most networks.

    @classmethod
    def size_arguments(cls, channels: Channels, shape: Shape) -> dict[str, Any]:
        return {
            "in_channels": len(channels.inputs),
            "out_channels": len(channels.outputs),
            "vector_channels": len(channels.vector),
            "shape": list(shape),
        }

    def vector_length(self) -> int:
        return self.config["vector_channels"]

    def recorded_shape(self) -> Shape:
        return tuple(self.config["shape"])

    def set_fused(self, fused: bool) -> None:
        """Choose between tuned and plain layers, if it has both."""

    def for_sampling(self) -> Self:
        """Return this network, or an equivalent that is quicker over many passes."""
        return self

    def checkpoint_blocks(self, levels: int | None = None) -> None:
        """Compute each block again in the backward pass, and so keep fewer activations."""
        for block in self.blocks():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def blocks(self) -> list[nn.Module]:
        return [each for each in self.modules() if type(each).__name__ in self._repeated_blocks]

    def boundary_parameters(self) -> set[str]:
        """The names of the parameters in the input and output layers."""
        layers = nn.ModuleList([*self.input_layers(), *self.output_layers()])
        inside = set(layers.parameters())
        return {name for name, parameter in self.named_parameters() if parameter in inside}

    def saved_buffers(self) -> dict[str, Tensor]:
        saved = self.state_dict().keys()
        return {name: buffer for name, buffer in self.named_buffers() if name in saved}

    @classmethod
    def from_config(cls, config: Any = None, *arguments: Any, **options: Any) -> Any:
        require_own_class("This network", (config or {}).get("_class_name"), cls)
        return super().from_config(config, *arguments, **options)


def require_trainable(network: Network) -> None:
    """Refuse now what would otherwise fail at the first checkpoint, or when that is loaded."""
    ends = (network.input_layers(), network.output_layers())
    if not _takes_three_arguments(network):
        problem = "must define forward(self, sample, timestep, vector)"
    elif not all(isinstance(layers, list | tuple) for layers in ends):
        problem = "must return lists from input_layers and output_layers"
    elif network._repeated_blocks and not network.blocks():
        problem = f"has no module of the classes {network._repeated_blocks}. Mend _repeated_blocks"
    elif len([*network.named_parameters(remove_duplicate=False)]) > len([*network.parameters()]):
        problem = "holds one parameter under two names, which safetensors cannot save. Untie them"
    elif not _rebuilds(network):
        problem = (
            "cannot be rebuilt from its config. Decorate __init__ with @register_to_config, and "
            "give it every argument by name, with plain values"
        )
    else:
        return
    raise InputError(f"model._target_: {type(network).__name__} {problem}.")


def _takes_three_arguments(network: Network) -> bool:
    try:
        inspect.signature(network.forward).bind("sample", "timestep", "vector")
    except TypeError:
        return False
    return True


def _rebuilds(network: Network) -> bool:
    try:
        twin = type(network).from_config(json.loads(network.to_json_string()))
        twin.load_state_dict(network.state_dict())
    except (TypeError, AttributeError, RuntimeError):
        return False
    return True


def with_weights(network: Network, weights: Mapping[str, Tensor]) -> Network:
    twin = copy.deepcopy(network)
    twin.load_state_dict(weights)
    return twin
