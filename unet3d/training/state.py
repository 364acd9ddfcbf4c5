"""Everything that changes during training, and so everything that a checkpoint holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from unet3d.data.intensity import IntensityScale
from unet3d.models.network import Network
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.structs import Batch, Geometry, Volume
from unet3d.training.parallel import Replicated
from unet3d.training.scaling import LossScale
from unet3d.training.schedule import LearningRate


class Task(Protocol):
    """What is learnt: `Denoiser` or `Autoencoding`. Only `add_noise` draws random numbers."""

    def add_noise(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        quantiles: Tensor | None = None,
        training: bool = True,
    ) -> Any: ...

    def predict(self, network: Any, noised: Any) -> Any: ...

    def loss(self, prediction: Any, noised: Any) -> dict[str, Tensor]: ...


def total_loss(
    task: Task,
    network: nn.Module,
    batch: Batch,
    generators: Sequence[torch.Generator],
    quantiles: Tensor | None = None,
) -> Tensor:
    """Return the sum of the loss's terms for each volume, outside the training step."""
    noised = task.add_noise(batch, generators, quantiles, network.training)
    return reduce(torch.add, task.loss(task.predict(network, noised), noised).values())


class Export(Protocol):
    """What previews and saves the exponential moving average (EMA), such as a pipeline."""

    guide: Network | None  # The EMA of an earlier step, for autoguidance.
    scale: IntensityScale

    @property
    def geometry(self) -> Geometry: ...

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Volume: ...

    def note_step(self, step: int) -> None: ...

    def save_pretrained(self, save_directory: str, **options: Any) -> None: ...


@dataclass(frozen=True)
class StepSettings:
    seed: int
    accumulation: int
    learning_rate: LearningRate
    max_grad_norm: float | None
    ema_decay: float
    precision: str
    stratified: bool
    placement: Placement
    heartbeat: Heartbeat


@dataclass
class Progress:
    step: int = 0
    position: int = 0  # Examples taken from the stream by all ranks together.
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    best_by_score: bool = False

    def note_validation(self, results: dict[str, float]) -> bool:
        """Return whether this step is the best so far: by score if measured, else by loss."""
        if "score" in results and self.best_loss is None:
            self.best_by_score = True
        # A run whose best is recorded in `quality` must go on comparing by that.
        loss = results.get("score" if self.best_by_score else "quality", results.get("val_loss"))
        best = math.inf if self.best_loss is None else self.best_loss
        if loss is not None and loss < best:
            self.best_step, self.best_loss = self.step, loss
        return self.best_step == self.step


@dataclass
class TrainState:
    task: Task
    network: Network
    ema: Network
    export: Export
    optimizer: torch.optim.Optimizer
    parallel: Replicated
    loss_scale: LossScale | None
    progress: Progress = field(default_factory=Progress)
    has_stepped: bool = False  # In this process.

    @cached_property
    def ema_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.ema.named_parameters())

    @cached_property
    def buffer_names(self) -> list[str]:
        return list(self.ema.saved_buffers())
