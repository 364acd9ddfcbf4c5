"""One optimiser step: fetch, noise, predict, loss, backward and update."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain

import torch
from torch import Tensor

from unet3d.runtime.devices import autocast, tuned_convolutions
from unet3d.runtime.seeding import numpy_generator, seed_default_generator, torch_generator
from unet3d.structs import Batch
from unet3d.training.ema import restore_buffers
from unet3d.training.state import StepSettings, TrainState, total_loss
from unet3d.training.step_result import StepResult
from unet3d.training.update import update


def train_step(
    state: TrainState,
    batches: Iterator[Batch],
    settings: StepSettings,
    stop_code: Callable[[], int] | None = None,
) -> StepResult:
    """Accumulate gradients over `settings.accumulation` batches, then update the weights."""
    task = state.task
    device = state.parallel.device
    heartbeat = settings.heartbeat
    heartbeat.step = state.progress.step + 1
    batches = _warm_up_ddp_buckets(state, batches, settings)
    scale = state.loss_scale.scale if state.loss_scale else 1.0
    losses = []
    all_terms = []
    for index in range(settings.accumulation):
        is_last = index == settings.accumulation - 1  # Only the last pass needs an all-reduce.
        batch = next(batches)
        heartbeat.beat("forward")
        generators = _generators(batch, settings, device)
        quantiles = stratified_quantiles(batch, state.progress.position, settings)
        with state.parallel.training_pass(reduce=is_last) as network, tuned_convolutions():
            with autocast(device, settings.precision):
                noised = task.add_noise(batch.to(device), generators, quantiles)
                prediction = task.predict(network, noised)
                terms = task.loss(prediction, noised)
                loss = reduce(torch.add, terms.values())  # One value per volume.
            heartbeat.beat("backward")
            (loss.mean() * (scale / settings.accumulation)).backward()
        losses.append(loss.detach())
        all_terms.append({name: term.detach() for name, term in terms.items()})
        del noised, prediction  # Otherwise they would stay in memory through the next pass.
    return update(state, torch.stack(losses), all_terms, settings, stop_code)


def _generators(
    batch: Batch, settings: StepSettings, device: torch.device
) -> list[torch.Generator]:
    """Seed dropout, and return one noise generator per example.

    Every draw depends only on the seed and the example's position, so a resumed run is exact.
    """
    seed_default_generator(settings.seed, "dropout", batch.positions[0], device=device)
    return [
        torch_generator(settings.seed, "noise", position, device=device)
        for position in batch.positions
    ]


def stratified_quantiles(
    batch: Batch, first_position: int, settings: StepSettings
) -> Tensor | None:
    """Return each volume's quantile of the timestep distribution, by stratified sampling.

    The timesteps are split into as many equally likely strata as the global batch has volumes.
    Each volume draws from its own, so the loss varies less between steps (Kingma et al., 2021).
    """
    if not settings.stratified:
        return None
    count = len(batch.positions) * settings.accumulation * settings.placement.world_size
    draws = []
    for position in batch.positions:
        stratum = position - first_position
        draws.append(stratum + numpy_generator(settings.seed, "level", position).random())
    return torch.tensor(draws) / count


def _warm_up_ddp_buckets(
    state: TrainState, batches: Iterator[Batch], settings: StepSettings
) -> Iterator[Batch]:
    """Before the first step, move the gradients into DDP's buckets. Return the same batches.

    Gradients that accumulate outside the buckets would be held twice. DDP moves them there only in
    a pass that all-reduces, so this runs one such pass and discards its result.
    """
    if state.has_stepped or settings.accumulation == 1 or not state.parallel.has_buckets:
        return batches
    batch = next(batches)
    device = state.parallel.device
    settings.heartbeat.beat("forward")
    with state.parallel.training_pass(reduce=True) as network, tuned_convolutions():
        with autocast(device, settings.precision):
            generators = _generators(batch, settings, device)
            loss = total_loss(state.task, network, batch.to(device), generators)
        settings.heartbeat.beat("backward")
        loss.mean().backward()
    state.optimizer.zero_grad(set_to_none=False)
    restore_buffers(state)
    return chain([batch], batches)
