"""The reasons to end a run early: a signal, low memory, or divergence."""

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unet3d.data.stream.examples import ExampleStream
from unet3d.runtime.errors import DivergenceError, JobError, PreemptedError, ResourceError
from unet3d.runtime.folders import checkpoint_steps
from unet3d.training.state import Progress, TrainState
from unet3d.training.step_result import LOW_MEMORY, OUT_OF_TIME, StepResult


def suspects(result: StepResult, stream: ExampleStream, progress: Progress) -> list[str]:
    """Return the names of the cases that may have caused a step to be skipped.

    These are the cases with a non-finite loss, or all of the step's cases if only the gradient was
    not finite.
    """
    if result.finite:
        return []
    first = progress.position - len(result.losses)
    bad = [offset for offset, loss in enumerate(result.losses) if not math.isfinite(loss)]
    offsets = bad or range(len(result.losses))
    names = [stream.case_at(first + offset).name for offset in offsets]
    return list(dict.fromkeys(names))  # Removes repeats and keeps the order.


@dataclass(frozen=True)
class Stopping:
    run_dir: Path
    resume_dir: Path  # The `run.dir` that resumes it. For a part of a cascade, that is the whole's.
    max_skipped_steps: int
    signal_received: Callable[[], int]
    memory_is_low: Callable[[], bool]
    time_is_up: Callable[[], bool]
    on_signal: Callable[[str], object]

    def code(self) -> int:
        """Return this rank's stop code, or 0. It takes effect once the ranks have exchanged it."""
        if signal_number := self.signal_received():
            return signal_number
        if self.memory_is_low():
            return LOW_MEMORY
        return OUT_OF_TIME if self.time_is_up() else 0

    def error(self, result: StepResult, step: int) -> JobError:
        """Return the error that ends the run, for the first rank that asked to stop."""
        asked = enumerate(result.stop_codes)
        rank, code = next((rank, code) for rank, code in asked if code not in (0, OUT_OF_TIME))
        saved = (
            f"Step {step} is saved. Run the same command with run.dir={self.resume_dir} to go on."
        )
        if code == LOW_MEMORY:
            return ResourceError(
                f"Stopped because rank {rank}'s machine is running out of RAM. End other jobs or "
                f"lower hardware.workers; the limit is watchdog.memory_reserve_gib. {saved}"
            )
        return PreemptedError(f"Stopped by {signal.Signals(code).name} on rank {rank}. {saved}")

    def announce(self, result: StepResult, step: int) -> None:
        """Report a stop by signal before the checkpoint is saved, in case the save is killed."""
        names = [signal.Signals(code).name for code in result.stop_codes if code > 0]
        if names:
            self.on_signal(
                f"Stopped by {names[0]}, and saving step {step}. If this is the last word, the "
                "save was cut short, and the run resumes from the checkpoint before."
            )

    def check_divergence(
        self, result: StepResult, stream: ExampleStream, state: TrainState, total_steps: int
    ) -> None:
        """Raise an error if too many steps in a row were skipped, or the loss scale ran out."""
        progress = state.progress
        limit = self.max_skipped_steps
        if progress.step == total_steps:
            # A run must not end as a success in the middle of diverging.
            limit = min(limit, 3, total_steps)
        if progress.skipped_in_a_row >= limit:
            found = f"the {progress.skipped_in_a_row} steps up to step {progress.step} had "
            cases = ", ".join(suspects(result, stream, progress))
            if cases:
                found += f"a non-finite loss or gradient, the last with {cases}"
            else:
                found += "no gradient at all, so nothing is learnt"
        elif state.loss_scale and state.loss_scale.is_exhausted:
            found = f"at step {progress.step}, fp16 gradients overflow even with no loss scale"
        else:
            return
        if steps := checkpoint_steps(self.run_dir):
            advice = f"The last checkpoint in {self.run_dir} is of step {steps[-1]}. Resume with"
        else:
            advice = "No checkpoint had been written. Start again with"
        fix = "a lower train.lr, or with hardware.precision=fp32"
        raise DivergenceError(f"Training diverged: {found}. {advice} {fix}.")
