"""Rank 0's record of a run: metrics.jsonl, trackers, previews and the progress bar."""

import json
import math
import os
import resource
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker
from PIL import Image
from torch.utils.tensorboard.summary import hparams

from unet3d.reports.montage import save_picture
from unet3d.runtime.atomic import write_text
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import is_disk_full
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.seeding import derive_seed
from unet3d.training.state import TrainState
from unet3d.training.step_result import StepResult

FORMAT_VERSION = 1
_TRAINING = "Training"
# The metrics by which TensorBoard's HParams tab compares runs.
_COMPARED = ("val_error", "score", "distance", "variety", "copies", "volumes_per_second")


def _record_settings(tracker: GeneralTracker, settings: Mapping[str, Any]) -> None:
    if not isinstance(tracker, TensorBoardTracker):
        tracker.store_init_configuration(dict(settings))
        return
    # accelerate's own call would log the settings as a separate run, apart from this one's metrics.
    hyperparameters = {}
    for key, value in settings.items():
        hyperparameters[key] = value if isinstance(value, int | float) else str(value)
    for summary in hparams(hyperparameters, dict.fromkeys(_COMPARED, 0)):
        tracker.writer.file_writer.add_summary(summary)


def _hide_disk_full_in_threads() -> None:
    """Stop TensorBoard's writer thread from printing a traceback when the disk is full.

    The next call to the writer raises the same error in the main thread.
    """
    previous_hook = threading.excepthook

    def hook(raised: threading.ExceptHookArgs) -> None:
        if not is_disk_full(raised.exc_value):
            previous_hook(raised)

    threading.excepthook = hook


def start_trackers(
    run_dir: Path, step: int, wandb_project: str | None, settings: Mapping[str, Any]
) -> list[GeneralTracker]:
    _hide_disk_full_in_threads()
    # purge_step hides what a killed run logged after its last checkpoint.
    trackers = [TensorBoardTracker("tensorboard", run_dir, purge_step=step + 1)]
    if wandb_project:
        run_id = f"{derive_seed(str(run_dir.resolve())):x}"
        trackers.append(
            WandBTracker(wandb_project, name=run_dir.name, id=run_id, dir=run_dir, resume="allow")
        )
    for tracker in trackers:
        tracker.start()
        _record_settings(tracker, settings)
    return trackers


def _drop_lines_after(path: Path, step: int) -> None:
    """Remove the lines of the steps after `step`, since a resumed run takes those steps again.

    Lines that cannot be parsed are removed too, since a kill may have cut the last one short.
    """
    kept = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= step:
                kept.append(line.decode() + "\n")
    write_text(path, "".join(kept))


def _peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS reports bytes, and Linux KiB.
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


class MetricsLogger:
    def __init__(
        self, run_dir: Path, state: TrainState, total_steps: int, trackers: Sequence[GeneralTracker]
    ) -> None:
        self._run_dir = run_dir
        self._state = state
        self._trackers = trackers
        path = run_dir / "metrics.jsonl"
        if path.exists():
            _drop_lines_after(path, state.progress.step)
        self._metrics = path.open("a", buffering=1)
        self._bar = progress_bar(_TRAINING, total_steps, "step", start=state.progress.step)
        self._shown: dict[str, float] = {}
        self._is_first = True

    def log(
        self, result: StepResult, seconds: float, validation: dict[str, float], suspects: list[str]
    ) -> None:
        state = self._state
        step = state.progress.step
        values = {
            "loss": result.loss,
            **{f"loss/{name}": term for name, term in result.terms.items()},
            "lr": state.optimizer.param_groups[0]["lr"],
            "grad_norm": result.grad_norm,
            "volumes_per_second": len(result.losses) / seconds,
            "peak_memory_gib": _peak_memory_gib(state.parallel.device),
            **validation,
        }
        if self._is_first and state.parallel.device.type == "cuda":
            # cuDNN's benchmarking in the first step took workspace that later steps do not need.
            torch.cuda.reset_peak_memory_stats()
        self._is_first = False
        for name in ("val_loss", "val_error", "score"):
            if name in validation:
                self._shown[name] = validation[name]
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        line: dict[str, Any] = {"step": step}
        for name in values:
            # JSON has no NaN, so a value that is not finite is written as null.
            line[name] = finite.get(name)
        line["samples"] = state.progress.position
        if not result.finite:
            line["skipped"] = suspects
            cause = "gradient" if math.isfinite(result.loss) else "loss"
            hint = ""
            if cause == "gradient" and state.loss_scale is not None:
                hint = " The fp16 loss scale is now lower; a few of these are normal."
            say(f"Step {step} skipped: non-finite {cause} with {', '.join(suspects)}.{hint}")
        self._metrics.write(json.dumps({**line, "format_version": FORMAT_VERSION}) + "\n")
        for tracker in self._trackers:
            tracker.log(finite, step=step)
        if result.finite:  # The bar shows an exponential moving average of the loss.
            self._shown["loss"] = 0.95 * self._shown.get("loss", result.loss) + 0.05 * result.loss
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()

    @contextmanager
    def activity(self, name: str) -> Iterator[None]:
        """Put `name` on the progress bar in place of "Training", since the bar stands still."""
        self._bar.set_description(name)
        yield
        self._bar.set_description(_TRAINING)

    def log_preview(self, with_scan: Image.Image, without: Image.Image | None) -> None:
        """Save and log the preview. Remote trackers get the picture without the patient's scan."""
        step = self._state.progress.step
        save_picture(with_scan, Ledger(self._run_dir, "train"), f"samples/step-{step:08d}.png")
        for tracker in self._trackers:
            if isinstance(tracker, TensorBoardTracker):
                images = {"preview": np.array(with_scan)[None]}
                tracker.log_images(images, step=step, dataformats="NHWC")
            elif without is not None:
                tracker.log_images({"preview": np.array(without)[None]}, step=step)

    def sync(self) -> None:
        """Put the metrics on disk before a checkpoint claims that these steps are done."""
        os.fsync(self._metrics.fileno())

    def close(self) -> None:
        self._bar.close()
        with suppress(OSError):  # A full disk must not hide the error that ended the run.
            self._metrics.close()
            for tracker in self._trackers:
                tracker.finish()
