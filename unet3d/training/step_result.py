"""One all-gather per step, by which the ranks agree on the loss, on skipping and on stopping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from unet3d.runtime.placement import Placement

LOW_MEMORY, OUT_OF_TIME = -1, -2  # Any other stop code is a signal's number.


@dataclass(frozen=True)
class StepResult:
    """The outcome of one training step. It is the same on every rank."""

    losses: list[float]  # One per volume of the step, in the data stream's order.
    terms: dict[str, float]  # The mean of each term, if the loss has several.
    grad_norm: float
    stop_codes: list[int]  # One per rank. 0 means that training continues.

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)

    @property
    def is_interrupted(self) -> bool:
        return any(code not in (0, OUT_OF_TIME) for code in self.stop_codes)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def agree(
    losses: Tensor,
    terms: Sequence[dict[str, Tensor]],
    grad_norm: Tensor,
    total_norm: Callable[[Sequence[float]], float],
    stop_code: int,
    placement: Placement,
) -> StepResult:
    """Gather every rank's losses, gradient norm and stop code into one result.

    `losses` holds this rank's values, as (accumulation, batch). This is the only place where a
    step waits for the GPU.
    """
    names = list(terms[0]) if len(terms[0]) > 1 else []
    count = losses.numel()
    # Each rank sends one row: its losses, the mean of each term, its norm and its stop code.
    row = losses.new_empty(count + len(names) + 2, dtype=torch.float32)
    row[:count] = losses.flatten()
    row[-2] = grad_norm
    for column, name in enumerate(names, start=count):
        row[column] = torch.cat([batch[name] for batch in terms]).mean()
    # Assigning to a slice fills it on the device. Assigning to row[-1] would copy, and so wait.
    row[-1:] = stop_code
    rows = [row]
    if placement.world_size > 1:  # An all-gather takes half the hops of an all-reduce.
        rows = [torch.empty_like(row) for _ in range(placement.world_size)]
        dist.all_gather(rows, row)
    table = torch.stack(rows).cpu()
    losses_by_rank = table[:, :count].unflatten(1, losses.shape)  # (rank, accumulation, batch)
    term_means = table[:, count:-2].mean(0)
    return StepResult(
        losses=losses_by_rank.transpose(0, 1).flatten().tolist(),
        terms=dict(zip(names, term_means.tolist(), strict=True)),
        grad_norm=total_norm(table[:, -2].tolist()),
        stop_codes=table[:, -1].to(torch.int64).tolist(),
    )
