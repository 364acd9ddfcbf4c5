"""The exponential moving average (EMA) of the weights, which is validated, sampled and exported."""

import torch
import torch.distributed as dist
from torch import Tensor

from unet3d.training.state import TrainState


def ema_decay(step: int, limit: float) -> float:
    """Return the decay, which warms up to `limit` so that a short run forgets its random start."""
    return min(limit, step / (step + 9))


@torch.no_grad()
def update_ema(state: TrainState, limit: float) -> None:
    """Move the EMA towards the weights: ema = decay * ema + (1 - decay) * weights."""
    parallel = state.parallel
    averages = []
    for name in parallel.pieces:
        average: Tensor = state.ema_parameters[name]
        if parallel.shards_weights:
            average = average[parallel.rows(name)]  # Each rank updates only its own shard.
        averages.append(average)
    decay = ema_decay(state.progress.step, limit)
    torch._foreach_lerp_(averages, list(parallel.pieces.values()), 1 - decay)
    # Buffers, such as BatchNorm's statistics, are copied. Every rank takes those of rank 0.
    for name in state.buffer_names:
        buffer = state.network.get_buffer(name)
        if dist.is_initialized():
            dist.broadcast(buffer, 0)
        state.ema.get_buffer(name).copy_(buffer)


@torch.no_grad()
def restore_buffers(state: TrainState) -> None:
    """Copy the EMA's buffers into the network, which undoes what a discarded pass did to them.

    The EMA holds the buffers of the last step that was not skipped.
    """
    for name in state.buffer_names:
        state.network.get_buffer(name).copy_(state.ema.get_buffer(name))
