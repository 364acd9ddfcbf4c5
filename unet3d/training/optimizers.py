"""AdamW, and Muon for the hidden weights with AdamW for the rest."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unet3d.runtime.devices import capability_of

# Coefficients of the quintic Newton-Schulz iteration (K. Jordan et al., 2024).
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
# Gives an orthogonal update the size of AdamW's, so that one learning rate serves both.
_ADAM_RMS = 0.2
_NOT_HIDDEN = ("conv_in", "conv_out", "time_")


def orthogonalise(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Keep the singular vectors and bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T, dtype).T
    a, b, c = _QUINTIC
    matrix = (matrix / (matrix.norm() + 1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.AdamW):
    """The first group takes Muon's step, with `betas[0]` as its momentum; the second AdamW's.

    `torch.optim.Muon` takes no convolution kernels and computes in bf16, which Turing lacks.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        rate, momentum = group["lr"], group["betas"][0]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
            state["step"] += 1
            ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum)
            # In fp32, the iteration would cost a GPU more than a large model's own pass.
            on_tensor_cores = (capability_of(weight.device) or 0) >= 7
            dtype = torch.float16 if on_tensor_cores else torch.float32
            update = orthogonalise(ahead.flatten(1), dtype)
            weight.mul_(1 - rate * group["weight_decay"])
            weight.add_(
                update.reshape(weight.shape), alpha=-rate * _ADAM_RMS * max(update.shape) ** 0.5
            )
            weight.grad = None  # AdamW passes over parameters without a gradient.
        super().step()


@dataclass(frozen=True)
class OptimizerSettings:
    name: str
    lr: float
    betas: tuple[float, float]
    weight_decay: float


def make_optimizer(
    settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter], sharder: Any = None
) -> torch.optim.Optimizer:
    """`sharder` takes the parameters, the optimiser's class and its settings, as ZeRO's does."""
    hidden: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in parameters.items():
        is_hidden = parameter.ndim > 1 and not any(part in name for part in _NOT_HIDDEN)
        if parameter.requires_grad:
            (hidden if is_hidden else rest).append(parameter)
    groups, options = [{"params": hidden}, {"params": rest}], asdict(settings)
    kind = {"adamw": torch.optim.AdamW, "muon": Muon}[options.pop("name")]
    if sharder is not None:
        return sharder(groups, kind, fused=True, **options)
    return kind(groups, fused=True, **options)
