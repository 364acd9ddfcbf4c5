"""Update the weights from a step's gradients, once all ranks have agreed that they are finite."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from unet3d.runtime.errors import InputError
from unet3d.training.ema import restore_buffers, update_ema
from unet3d.training.optimizers import scale_gradients
from unet3d.training.state import StepSettings, TrainState
from unet3d.training.step_result import StepResult, agree


@torch.no_grad()
def update(
    state: TrainState,
    losses: Tensor,
    terms: Sequence[dict[str, Tensor]],
    settings: StepSettings,
    stop_code: Callable[[], int] | None,
) -> StepResult:
    """Clip the gradients, step the optimiser and update the EMA.

    If the loss or the gradient is not finite, every rank skips the update.
    """
    parallel = state.parallel
    scale = state.loss_scale.scale if state.loss_scale else 1.0
    settings.heartbeat.beat("agree")
    gradients = parallel.gradients()
    if not state.has_stepped:
        _require_gradients(parallel.pieces)
        state.has_stepped = True
    norm = nn.utils.get_total_norm(gradients) / scale
    code = stop_code() if stop_code is not None else 0
    result = agree(losses, terms, norm, parallel.total_norm, code, settings.placement)

    settings.heartbeat.beat("update")
    _advance(state, result, settings)
    if result.finite:
        limit = settings.max_grad_norm
        clipping = 1.0
        if limit and result.grad_norm > limit:
            clipping = limit / result.grad_norm
        local = parallel.local_optimizer(state.optimizer)
        scale_gradients(local, gradients, clipping / scale, every_step=state.loss_scale is not None)
        state.optimizer.step()
        update_ema(state, settings.ema_decay)
    else:
        restore_buffers(state)
    # Gradients that accumulate outside DDP's buckets would be held twice, so zero them in place.
    stay_in_buckets = settings.accumulation > 1 and parallel.has_buckets
    state.optimizer.zero_grad(set_to_none=not stay_in_buckets)
    return result


def _require_gradients(parameters: dict[str, nn.Parameter]) -> None:
    unused = [name for name, p in parameters.items() if p.requires_grad and p.grad is None]
    if unused:
        raise InputError(
            f"The loss does not depend on the network's {', '.join(unused[:5])}. Use every "
            "parameter in every pass, remove it, or name it in train.freeze."
        )


def _advance(state: TrainState, result: StepResult, settings: StepSettings) -> None:
    """Count the step, and bring the learning rate and the loss scale up to date."""
    progress = state.progress
    progress.step += 1
    progress.position += len(result.losses)
    if result.finite and result.grad_norm > 0:
        progress.skipped_in_a_row = 0
    else:
        progress.skipped_in_a_row += 1
    for group in state.optimizer.param_groups:
        group["lr"] = settings.learning_rate.at(progress.step)
    if state.loss_scale and math.isfinite(result.loss):
        state.loss_scale.update(overflowed=not result.finite)
