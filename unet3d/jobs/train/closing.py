"""What a run says of itself after its last step: why it ended, its verdict and the next command."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from unet3d.config.schema import Config
from unet3d.config.stored import whole_folder
from unet3d.evaluation.history import History
from unet3d.model_kind import kind_of
from unet3d.training.early_stopping import Reason
from unet3d.training.state import Progress

_TO_GO_ON = {
    Reason.COPIES: "",
    Reason.NO_GAIN: " To train on all the same, add train.stop_early=false.",
    Reason.TIME: " To train on, raise the minutes in its config.",
}


def closing_words(
    config: Config, run: Path, progress: Progress, reason: Reason | None, needs: Sequence[str]
) -> Iterator[str]:
    """`needs` are the inputs that the model cannot sample without."""
    if reason:
        yield f"The run ends early, since {reason}.{_TO_GO_ON[reason]}"
    yield f"Done at step {progress.step}. The model is in {run / 'model'}."
    if verdict := History.read(run).verdict():
        yield verdict.text
    elif progress.best_score is not None:
        yield f"The samples of step {progress.best_step} do not copy, so that step is the model."
    if "sample" in kind_of(config).refusals or whole_folder(config, run) != run:
        return
    folder = shlex.quote(str(run))
    if needs or progress.best_copies:
        yield f"Next: unet3d evaluate {folder}"
    else:
        yield f"Next: unet3d sample {folder} --count 16 --out samples"
