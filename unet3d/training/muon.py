"""Muon (Jordan et al., 2024): momentum, orthogonalised by a Newton-Schulz iteration.

`torch.optim.Muon` takes no convolution kernels and computes in bf16, which Turing lacks.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unet3d.runtime.devices import capability_of
from unet3d.runtime.group import sum_over_ranks

_QUINTIC = (3.4445, -4.775, 2.0315)  # The coefficients of the Newton-Schulz polynomial.
_ITERATIONS = 5
# Gives an orthogonal update the size of AdamW's, so that one learning rate serves both.
_ADAM_RMS = 0.2
# The most values in one batch of matrices. This bounds the iteration's memory.
_LARGEST_BATCH = 2**25
# The largest fraction of all the work in one batch, so that ranks can divide the batches evenly.
_LARGEST_SHARE = 1 / 12
# The number of batches that may be in transit between ranks while the next one is computed.
_IN_FLIGHT = 3


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1, and keep its singular vectors.

    `matrices` is (batch, rows, columns), and each must have a Frobenius norm of 1.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices


def scratch_values(parameters: int, ranks: int) -> int:
    """Return the most temporary values that a Muon step holds at once, for the memory planner."""
    batches_held = 3
    if ranks > 1:
        batches_held += _IN_FLIGHT
    return min(parameters // 8, _LARGEST_BATCH) * batches_held


@dataclass(frozen=True)
class Batch:
    """Weights that flatten to one shape, and the rank that orthogonalises their updates."""

    members: list[int]  # The indices of the weights.
    shape: tuple[int, int]
    owner: int


def _work(shape: tuple[int, int]) -> int:
    """Return the number of multiply-adds in one Newton-Schulz iteration on one matrix."""
    return min(shape) ** 2 * (2 * max(shape) + min(shape))


def make_batches(shapes: Sequence[tuple[int, int]], ranks: int) -> list[Batch]:
    """Group matrices of equal shape into batches, and assign each batch to a rank.

    Only the assignment depends on `ranks`, so the result is bit-identical for any number of ranks.
    """
    by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_shape[shape].append(index)

    max_work = sum(_work(shape) for shape in shapes) * _LARGEST_SHARE
    chunks = []
    for shape, members in by_shape.items():
        memory_limit = _LARGEST_BATCH / (shape[0] * shape[1])
        work_limit = max_work / _work(shape)
        size = max(int(min(memory_limit, work_limit)), 1)
        for start in range(0, len(members), size):
            chunks.append((members[start : start + size], shape))

    # Balance the load greedily: the costliest batch that is left goes to the least busy rank.
    chunks.sort(key=lambda chunk: -len(chunk[0]) * _work(chunk[1]))
    batches = []
    loads = [0] * ranks
    for members, shape in chunks:
        owner = loads.index(min(loads))
        loads[owner] += len(members) * _work(shape)
        batches.append(Batch(members, shape, owner))
    return batches


def _iteration_dtype(device: torch.device) -> torch.dtype:
    """Return fp16 on a GPU with tensor cores, and fp32 otherwise.

    In fp32, the iteration would cost a GPU more than a large model's own pass.
    """
    capability = capability_of(device)
    if capability is not None and capability >= 7:
        return torch.float16
    return torch.float32


def _updates(directions: Sequence[Tensor], shared: bool) -> Iterator[tuple[list[int], Tensor]]:
    """Yield each batch's members and their orthogonalised updates.

    If `shared`, each rank computes some batches and broadcasts them, so every rank must call this.
    """
    rank = dist.get_rank() if shared else 0
    ranks = dist.get_world_size() if shared else 1
    max_in_flight = _IN_FLIGHT if shared else 0
    matrices = [direction.flatten(1) for direction in directions]
    shapes = [(matrix.shape[0], matrix.shape[1]) for matrix in matrices]
    dtype = _iteration_dtype(directions[0].device)
    norms = torch._foreach_add(torch._foreach_norm(matrices), 1e-7)
    in_flight: deque[tuple[list[int], Tensor, Any]] = deque()
    for batch in make_batches(shapes, ranks):
        update = matrices[0].new_empty(len(batch.members), *batch.shape, dtype=dtype)
        if batch.owner == rank:
            for index, slot in zip(batch.members, update, strict=True):
                torch.div(matrices[index], norms[index], out=slot)  # Also stacks and casts.
            update = orthogonalise(update).contiguous()
        transfer = dist.broadcast(update, batch.owner, async_op=True) if shared else None
        in_flight.append((batch.members, update, transfer))
        if len(in_flight) > max_in_flight:
            yield _wait_for(*in_flight.popleft())
    while in_flight:
        yield _wait_for(*in_flight.popleft())


def _wait_for(members: list[int], update: Tensor, transfer: Any) -> tuple[list[int], Tensor]:
    if transfer is not None:
        transfer.wait()
    return members, update


def sharing_is_faster(directions: Sequence[Tensor]) -> bool:
    """Return whether dividing the iteration among the ranks beats running all of it on each.

    Both are timed: over a slow link, an update can take longer to receive than to compute.
    """
    seconds = []
    for shared in (True, False, True, False):  # The first two warm up.
        began = time.perf_counter()
        for _, update in _updates(directions, shared):
            last = update
        last[0, 0, 0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - began)
    totals = sum_over_ranks(torch.tensor(seconds[2:], device=last.device))
    shared_seconds, unshared_seconds = totals.tolist()
    return shared_seconds <= unshared_seconds


class Muon(torch.optim.AdamW):
    """Updates the first parameter group with Muon and the second with AdamW.

    `betas[0]` is Muon's momentum. With `replicated`, every rank has the same gradients, so the
    ranks can divide the iteration among them.
    """

    def __init__(self, groups: Any, replicated: bool = False, **options: Any) -> None:
        super().__init__(groups, **options)
        # None means that the first step decides whether the ranks divide the iteration.
        self._shared: bool | None = None if replicated else False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        if groups[0]["params"]:
            self._muon_step(groups[0])
        self.param_groups = groups[1:]  # AdamW must not see Muon's group.
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _muon_step(self, group: dict[str, Any]) -> None:
        weights = group["params"]
        lr = group["lr"]
        momentum = group["betas"][0]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        torch._foreach_add_([self.state[weight]["step"] for weight in weights], 1)
        averages = [self.state[weight]["exp_avg"] for weight in weights]
        directions = [weight.grad for weight in weights]
        torch._foreach_lerp_(averages, directions, 1 - momentum)
        # Nesterov momentum, written over the gradients.
        torch._foreach_lerp_(directions, averages, momentum)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        if self._shared is None:
            self._shared = not weights[0].is_cuda or sharing_is_faster(directions)
        for members, updates in _updates(directions, self._shared):
            step_size = lr * _ADAM_RMS * max(updates.shape[1:]) ** 0.5
            for index, update in zip(members, updates, strict=True):
                weights[index].add_(update.view_as(weights[index]), alpha=-step_size)
