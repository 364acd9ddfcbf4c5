"""Train a cascade's stages in turn, each as an ordinary run in a process of its own."""

import shlex
from collections.abc import Callable
from pathlib import Path

from unet3d.config.cascade import stage_configs
from unet3d.config.schema import Config
from unet3d.jobs.train.run_files import require_run_or_room
from unet3d.jobs.train.sweep import Sequencer
from unet3d.runtime.console import say
from unet3d.runtime.errors import ExitStatus


def run_cascade(config: Config, train: Callable[[Config], object]) -> int:
    """Return the status of the first stage that does not finish.

    A finished stage is opened and closed again, so the same command resumes any of them, and trains
    one further if its number of steps has grown.
    """
    sequencer = Sequencer(config, train)
    folder = Path(sequencer.folder).absolute()
    sequencer.group.on_main(lambda: require_run_or_room(folder))
    stages, is_main = stage_configs(config, folder), sequencer.group.placement.is_main
    for number, stage in enumerate(stages, start=1):
        if is_main:
            kind = "super-resolution" if stage.cascade.coarse else "the base model"
            say(
                f"Part {number} of {len(stages)}: {kind}, at {'x'.join(map(str, stage.data.shape))}"
            )
        status, is_asked_to_stop = sequencer.run(stage)
        if is_asked_to_stop and not status and number < len(stages):
            status = ExitStatus.PREEMPTED
        if status:
            if is_main and status == ExitStatus.PREEMPTED:
                say(f"To go on with the cascade, use run.dir={shlex.quote(str(folder))}.")
            return status if status > 0 else ExitStatus.CRASHED
    return ExitStatus.DONE
