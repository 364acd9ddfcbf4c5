"""Everything that changes during training, and so everything that a checkpoint holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from unet3d.structs import Batch, Geometry, Volume
from unet3d.training.parallel import Replicated
from unet3d.training.scaling import LossScale


class Trainee(Protocol):
    """A diffusion pipeline or an autoencoder. Only its `network` is trained."""

    @property
    def network(self) -> Any: ...

    @property
    def geometry(self) -> Geometry: ...

    def loss(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        levels: Tensor | None = None,
        network: nn.Module | None = None,
    ) -> Tensor: ...

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Volume: ...

    def save_pretrained(self, save_directory: str, **options: Any) -> None: ...


@dataclass
class Progress:
    step: int = 0
    position: int = 0  # Samples taken from the stream by all ranks together.
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_loss: float | None = None

    def note_validation(self, results: dict[str, float]) -> bool:
        """Return whether this step is the best so far: by quality if measured, else by loss."""
        loss = results.get("quality", results.get("val_loss"))
        if loss is not None and loss < (float("inf") if self.best_loss is None else self.best_loss):
            self.best_step, self.best_loss = self.step, loss
        return self.best_step == self.step


@dataclass
class TrainState:
    trainee: Trainee
    average: Trainee
    optimizer: torch.optim.Optimizer
    parallel: Replicated
    loss_scale: LossScale | None
    progress: Progress = field(default_factory=Progress)
