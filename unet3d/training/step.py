"""One optimiser step."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from unet3d.runtime.devices import autocast
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.runtime.seeding import seed_default_generator, torch_generator
from unet3d.structs import Batch
from unet3d.training.agreement import Agreement, agree
from unet3d.training.ema import update_average
from unet3d.training.schedule import LearningRate
from unet3d.training.state import TrainState


@dataclass(frozen=True)
class StepSettings:
    seed: int
    accumulation: int
    learning_rate: LearningRate
    max_grad_norm: float | None
    ema_decay: float
    precision: str


def match_gradient_strides(model: nn.Module) -> None:
    """Give gradients their parameter's strides, which DDP's buckets expect.

    Autograd does so itself except along axes of size 1, as in 1x1x1 and 1x3x3 kernels.
    """
    for parameter in model.parameters():
        if parameter.requires_grad and 1 in parameter.shape and parameter.ndim > 1:

            def restride(gradient: Tensor, like: Tensor = parameter) -> Tensor:
                if gradient.stride() == like.stride():
                    return gradient
                return torch.empty_like(like).copy_(gradient)

            parameter.register_hook(restride)


class Stepper:
    """Holds the only reference to the DDP wrapper, so nothing else can start its collectives."""

    def __init__(
        self,
        state: TrainState,
        settings: StepSettings,
        accelerator: Accelerator,
        placement: Placement,
        heartbeat: Heartbeat,
    ) -> None:
        self._state = state
        self._settings = settings
        self._accelerator = accelerator
        self._placement = placement
        self._heartbeat = heartbeat
        model = state.pipeline.unet.train()
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        match_gradient_strides(model)
        self._wrapped = accelerator.prepare_model(model)

    def __call__(
        self, batches: Iterator[Batch], stop_code: Callable[[], int]
    ) -> tuple[Agreement, float]:
        """Return what the ranks agreed, and the seconds that the step took."""
        state, settings, began = self._state, self._settings, time.perf_counter()
        self._heartbeat.step = state.progress.step + 1
        losses = [
            self._backward(next(batches), reduce=remaining == 0)
            for remaining in reversed(range(settings.accumulation))
        ]
        self._heartbeat.beat("agree")
        state.scaler.unscale_(state.optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self._parameters, settings.max_grad_norm or torch.inf)
        agreed = agree(torch.stack(losses), grad_norm, stop_code(), self._placement)
        self._heartbeat.beat("update")
        self._update(agreed)
        return agreed, time.perf_counter() - began

    def _backward(self, batch: Batch, reduce: bool) -> Tensor:
        seed, device = self._settings.seed, self._accelerator.device
        self._heartbeat.beat("forward")
        seed_default_generator(seed, "dropout", batch.positions[0], device=device)
        generators = [torch_generator(seed, "noise", at, device=device) for at in batch.positions]
        with nullcontext() if reduce else self._accelerator.no_sync(self._wrapped):
            with autocast(device, self._settings.precision):
                losses = self._state.pipeline.loss(
                    batch.to(device), generators, denoiser=self._wrapped
                )
            self._heartbeat.beat("backward")
            self._state.scaler.scale(losses.mean() / self._settings.accumulation).backward()
        return losses.detach()

    def _update(self, agreed: Agreement) -> None:
        state, settings, progress = self._state, self._settings, self._state.progress
        progress.step += 1
        progress.position += len(agreed.losses)
        progress.skipped_in_a_row = 0 if agreed.finite else progress.skipped_in_a_row + 1
        for group in state.optimizer.param_groups:
            group["lr"] = settings.learning_rate.at(progress.step)
        if agreed.finite:
            state.optimizer.step()
            update_average(
                state.average.unet, state.pipeline.unet, progress.step, settings.ema_decay
            )
        state.scaler.update()  # Lowers the fp16 loss scale after an overflow.
        state.optimizer.zero_grad()
