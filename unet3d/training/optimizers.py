"""AdamW, and Muon for the hidden weights with AdamW for the rest."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from unet3d.training.muon import Muon


@dataclass(frozen=True)
class OptimizerSettings:
    name: str
    lr: float
    betas: tuple[float, float]
    weight_decay: float
    boundary: Collection[str] = ()  # The parameters of the input and output layers.


def make_optimizer(
    settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter], sharder: Any = None
) -> torch.optim.Optimizer:
    """Build the optimiser with two parameter groups: the hidden layers' weights, and the rest.

    `sharder` is a wrapper such as `ZeroRedundancyOptimizer`. It is called with the groups, the
    optimiser's class and its options.
    """
    hidden: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        if parameter.ndim > 1 and name not in settings.boundary:
            hidden.append(parameter)
        else:
            rest.append(parameter)
    groups = [{"params": hidden}, {"params": rest}]
    options = asdict(settings)
    del options["name"], options["boundary"]
    optimizer_class = {"adamw": torch.optim.AdamW, "muon": Muon}[settings.name]
    if sharder is not None:
        return sharder(groups, optimizer_class, fused=True, **options)
    if optimizer_class is Muon:
        options["replicated"] = dist.is_initialized() and dist.get_world_size() > 1
    return optimizer_class(groups, fused=True, **options)


def scale_gradients(
    optimizer: Any, gradients: list[Tensor], factor: float, every_step: bool
) -> None:
    """Multiply the gradients by `factor`, which undoes loss scaling and clips them.

    `every_step` says that every step needs a factor, as with loss scaling. Fused AdamW then applies
    it inside its own kernel, which saves a pass over the gradients.
    """
    if every_step and not isinstance(optimizer, Muon):
        optimizer.grad_scale = torch.full((), 1 / factor, device=gradients[0].device)
    elif factor != 1:
        torch._foreach_mul_(gradients, factor)
