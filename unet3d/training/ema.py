"""The moving average of the weights (EMA), which is what gets validated, previewed and exported."""

import torch
import torch.distributed as dist

from unet3d.training.state import TrainState


def ema_decay(step: int, limit: float) -> float:
    """Early on the decay is lower, so that a short run forgets its random start."""
    return min(limit, step / (step + 9))


@torch.no_grad()
def update_ema(state: TrainState, limit: float) -> None:
    parallel, averages = state.parallel, state.ema_parameters
    own = [
        averages[name][parallel.rows(name)] if parallel.shards_weights else averages[name]
        for name in parallel.pieces
    ]
    share = 1 - ema_decay(state.progress.step, limit)
    torch._foreach_lerp_(own, list(parallel.pieces.values()), share)
    # Buffers, such as BatchNorm's statistics, are copied. Every rank takes those of the first.
    for name in state.buffer_names:
        buffer = state.network.get_buffer(name)
        if dist.is_initialized():
            dist.broadcast(buffer, 0)
        state.ema.get_buffer(name).copy_(buffer)


@torch.no_grad()
def restore_buffers(state: TrainState) -> None:
    """Undo what a discarded pass did to them. The EMA holds those of the last good step."""
    for name in state.buffer_names:
        state.network.get_buffer(name).copy_(state.ema.get_buffer(name))
