"""Take one of a run's checkpoints in hand, while the run may still be pruning them."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from unet3d.models.network import with_weights
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import checkpoint_steps
from unet3d.training.checkpoint import find_damage, read_progress
from unet3d.training.checkpointer import checkpoint_path
from unet3d.training.state import Progress
from unet3d.training.state_dict import Named

_ATTEMPTS = 5


@dataclass(frozen=True)
class Checkpoint:
    """Its tensors map their files, and so outlive the files' names."""

    step: int
    ema: Named
    raw: Named
    guide: Named | None
    copies: bool

    def load_into(self, pipeline: VolumePipeline) -> None:
        """Give the pipeline networks of its own, with this checkpoint's averaged weights."""
        pipeline.unet = with_weights(pipeline.unet, self.ema)
        pipeline.guide = None if self.guide is None else with_weights(pipeline.unet, self.guide)
        pipeline.note_step(self.step, self.copies)


def latest_progress(run: Path, steps: list[int]) -> Progress:
    """Return that of the newest checkpoint whose record can be read."""
    for step in reversed(steps):
        try:
            return read_progress(checkpoint_path(run, step))
        except InputError:
            if step == steps[0]:
                raise
    return Progress()


def _open(run: Path, wanted: str, steps: list[int]) -> Checkpoint:
    step = max(steps, default=None)
    if wanted != "latest":
        step = latest_progress(run, steps).best_step if wanted == "best" else int(wanted)
    if step is None or step not in steps:
        aside = next(run.glob(f"checkpoints/damaged-step-{step or 0:08d}-*"), None)
        found = f"has no checkpoint {wanted!r}"
        raise InputError(
            f"--checkpoint: {run} {f'found step {step} damaged: see {aside}' if aside else found}. "
            f"It keeps the steps {steps}, and has a best one only if it was validated."
        )
    folder = checkpoint_path(run, step)
    try:
        if not (damage := find_damage(folder)):
            files = (folder / f"{name}.safetensors" for name in ("ema", "model"))
            ema, raw = map(load_file, files)
            guide = folder / "guide.safetensors"
            # If the folder was pruned meanwhile, this raises, and is not taken for no guide.
            has_guide = guide in folder.iterdir()
            progress = read_progress(folder)
            copies = progress.copies or progress.source_copies
            return Checkpoint(step, ema, raw, load_file(guide) if has_guide else None, copies)
    except (OSError, SafetensorError) as error:
        damage = str(error)
    raise InputError(
        f"--checkpoint: {folder} is damaged ({damage}). Restore it, or choose among {steps}."
    )


def open_checkpoint(run: Path, wanted: str) -> Checkpoint:
    """`wanted` is "latest", "best" or a step. If the run moved on meanwhile, it looks again."""
    for _ in range(_ATTEMPTS - 1):
        steps = checkpoint_steps(run)
        try:
            return _open(run, wanted, steps)
        except InputError:
            if checkpoint_steps(run) == steps:
                raise
    return _open(run, wanted, checkpoint_steps(run))
