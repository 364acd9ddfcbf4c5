"""The guide of autoguidance (Karras et al., 2024): the EMA as it was halfway through the run."""

import copy

from safetensors.torch import load_file

from unet3d.models.network import with_weights
from unet3d.runtime.console import say
from unet3d.runtime.group import Group
from unet3d.training.checkpoint import find_damage
from unet3d.training.checkpointer import Checkpointer
from unet3d.training.state import TrainState


def guide_step(total_steps: int) -> int:
    return total_steps // 2


def keep_as_guide(state: TrainState) -> None:
    """Copy the current EMA for autoguidance to steer away from. Every rank must call this."""
    state.parallel.complete(state.ema)
    state.export.guide = None  # Free any earlier guide first, so that two are never in memory.
    state.export.guide = copy.deepcopy(state.ema)


def recover(state: TrainState, checkpointer: Checkpointer, total_steps: int, group: Group) -> None:
    """Give a guide to a run that resumes past its halfway step without one.

    That happens when the run is shortened, or when autoguidance is turned on late. The checkpoint
    that is nearest to halfway is then used.
    """
    halfway = guide_step(total_steps)
    now = state.progress.step
    if state.export.guide is not None or now < max(halfway, 1):
        return

    def choose_step() -> int | None:
        # The final weights cannot guide themselves.
        earlier = [step for step in checkpointer.steps() if step < max(total_steps, now)]
        for step in sorted(earlier, key=lambda step: abs(step - halfway)):
            checkpointer.heartbeat.beat("load", str(checkpointer.path(step)))
            if not find_damage(checkpointer.path(step)):
                say(f"The run is past halfway, so step {step} is the guide of autoguidance.")
                return step
        say(
            "Warning: diffusion.autoguidance needs an earlier checkpoint than the last, and there "
            "is none. The model samples without it. Train for more steps to get one."
        )
        return None

    step = group.on_main(choose_step)
    if step is not None:
        weights = load_file(checkpointer.path(step) / "ema.safetensors")
        state.export.guide = with_weights(state.ema, weights)
