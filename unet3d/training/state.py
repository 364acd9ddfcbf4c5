"""Everything that changes during training, and so everything that a checkpoint holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from unet3d.data.intensity import IntensityScale
from unet3d.evaluation.history import LEAST_GAIN
from unet3d.models.network import Network
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.placement import Placement
from unet3d.structs import Batch, Geometry, Volume
from unet3d.training.parallel import Replicated
from unet3d.training.scaling import LossScale
from unet3d.training.schedule import LearningRate

_LEAST_FALL = 0.99  # Of the held-out loss, to count as a gain.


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

    def note_step(self, step: int, copies: bool) -> None: ...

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
    seconds: float = 0.0  # Counted only against a limit.
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    best_score: float | None = None  # None until samples have been scored.
    best_copies: bool = False  # Then it has copied at every validation.
    copies: bool = False  # At the last validation.
    source_copies: bool = False  # The model that it was fine-tuned from did.
    # The score and the held-out loss at their last real falls, the later of which was `gain_step`.
    gains: dict[str, float] = field(default_factory=dict)
    gain_step: int = 0
    without_gain: int = 0  # Validations since then.

    @property
    def exports_this_step(self) -> bool:
        """A run's model is its best checkpoint if samples are scored, and else its latest."""
        return self.best_score is None or self.best_step == self.step

    def note_validation(self, results: dict[str, float]) -> bool:
        """Return whether this step is the best so far: by score if measured, else by loss."""
        lowest_loss = math.inf if self.best_loss is None else self.best_loss
        if "score" in results:
            self.copies = bool(results["copying"])
            if self.best_score is None or results["score"] <= self.best_score:
                self.best_step, self.best_score = self.step, results["score"]
                self.best_copies = self.copies
        elif self.best_score is None and results.get("val_loss", math.inf) < lowest_loss:
            self.best_step, self.best_loss = self.step, results["val_loss"]
        if "distance" in results:
            self._note_gains(results)
        return self.best_step == self.step

    def _note_gains(self, results: dict[str, float]) -> None:
        """A young model's samples are noise for a long while, in which only its loss falls."""
        self.without_gain += 1
        to_beat = {
            "score": self.gains.get("score", math.inf) - LEAST_GAIN,
            "val_loss": self.gains.get("val_loss", math.inf) * _LEAST_FALL,
        }
        for name, bar in to_beat.items():
            if results.get(name, math.inf) < bar:
                self.gains[name], self.gain_step, self.without_gain = results[name], self.step, 0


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
