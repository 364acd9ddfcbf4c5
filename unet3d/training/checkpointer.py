"""A run's checkpoints and exported model: which to write, keep and resume from."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from unet3d.runtime.atomic import atomic_folder, remove_folder
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError, ResourceError, bullet_list
from unet3d.runtime.folders import checkpoint_steps
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.integrity import seal_weights
from unet3d.training.checkpoint import find_damage, holds_other_files, save_checkpoint
from unet3d.training.state import Export, TrainState
from unet3d.training.state_dict import Named


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def save_sealed(export: Export, folder: Path) -> None:
    """Save the exported model, with a checksum inside each file of weights."""
    # One file, so that replacing it replaces all the weights at once.
    try:
        export.save_pretrained(str(folder), max_shard_size="1000GB")
    except SafetensorError as error:  # It holds the system's error only as text.
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
    for weights in list(folder.rglob("*.safetensors")):
        seal_weights(weights)


@dataclass(frozen=True)
class Checkpointer:
    """Manages a run's checkpoints. Only rank 0 uses it, while it holds the run folder's lock."""

    run_dir: Path
    keep: int
    heartbeat: Heartbeat

    def path(self, step: int) -> Path:
        return checkpoint_path(self.run_dir, step)

    def steps(self) -> list[int]:
        return checkpoint_steps(self.run_dir)

    def newest_whole(self) -> int | None:
        """Return the step of the newest intact checkpoint, or None if the run is new.

        Newer checkpoints that are damaged are renamed, not deleted.
        """
        damaged: dict[Path, str] = {}
        for step in reversed(self.steps()):
            self.heartbeat.beat("load", str(self.path(step)))
            if damage := find_damage(self.path(step)):
                damaged[self.path(step)] = damage
                continue
            for path, reason in damaged.items():
                renamed = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                say(f"Warning: {path} is damaged ({reason}). It is now {renamed.name}.")
            return step
        if damaged:
            listed = bullet_list([f"{path}: {reason}" for path, reason in damaged.items()])
            raise InputError(
                f"Every checkpoint is damaged:\n{listed}\nRestore one, or start a new run.dir with "
                f"train.init_from={self.run_dir / 'model'}."
            )
        if (self.run_dir / "model").exists():
            raise InputError(
                f"{self.run_dir} has a model but no checkpoint, and starting over would replace "
                f"it. Choose a new run.dir; train.init_from={self.run_dir} starts from this model."
            )
        return None

    def save(self, state: TrainState, groups: Iterator[tuple[str, Named]]) -> None:
        """Write a checkpoint, prune old ones and export. In that order, a failure loses nothing."""
        progress = state.progress
        # Weights, EMA, two moments and any guide, in fp32.
        bytes_per_parameter = 16 if state.export.guide is None else 20
        needed = bytes_per_parameter * state.ema.num_parameters()
        free = shutil.disk_usage(self.run_dir).free
        if free < needed:
            raise self._disk_error(
                f"it needs {needed / 1e6:,.0f} MB and {free / 1e6:,.0f} are free"
            )
        try:
            save_checkpoint(
                self.path(progress.step),
                state,
                groups,
                lambda file: self.heartbeat.beat("checkpoint", file),
            )
        except (OSError, SafetensorError) as error:
            raise self._disk_error(str(error)) from None
        for step in self.steps()[: -self.keep]:
            if step != progress.best_step and not holds_other_files(self.path(step)):
                remove_folder(self.path(step))
        self.export(state)

    def export(self, state: TrainState) -> None:
        """Make this step the run's model, unless an earlier one scored better."""
        progress = state.progress
        if progress.exports_this_step:
            state.export.note_step(progress.step, progress.copies or progress.source_copies)
            self.write_model(state.export)

    def write_model(self, export: Export) -> None:
        self.heartbeat.beat("checkpoint", str(self.run_dir / "model"))
        try:
            with atomic_folder(self.run_dir / "model") as partial:
                save_sealed(export, partial)
        except (OSError, SafetensorError) as error:
            raise self._disk_error(str(error)) from None

    def _disk_error(self, reason: str) -> ResourceError:
        steps = self.steps()
        kept = f"The checkpoint of step {steps[-1]} is whole. " if steps else ""
        return ResourceError(
            f"Cannot save to {self.run_dir}: {reason}. {kept}Free some disk space and run the "
            "same command again."
        )
