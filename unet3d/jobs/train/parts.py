"""Train a model's parts in turn, each as an ordinary run in a process of its own."""

import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from unet3d.config.load import to_yaml, with_absolute_paths
from unet3d.config.schema import Config
from unet3d.config.stored import WHOLE_CONFIG, require_same_settings
from unet3d.data.findings import show_shape
from unet3d.jobs.train.run_files import require_run_or_room, write_run_file
from unet3d.jobs.train.sweep import Sequencer
from unet3d.model_kind import Part, kind_of
from unet3d.runtime.console import say
from unet3d.runtime.errors import ExitStatus, InputError, explained
from unet3d.runtime.folders import checkpoint_steps
from unet3d.runtime.permissions import note_input
from unet3d.runtime.watchdog.outcome import record_status


@explained()
def _require_resumable(parts: Sequence[Config]) -> None:
    """Refuse at once what a later part would refuse only after the earlier ones had trained."""
    for part in parts:
        require_run_or_room(folder := Path(str(part.run.dir)))
        if checkpoint_steps(folder):
            require_same_settings(folder / "config.yaml", part)


@explained()
def _require_no_copying(part: Path) -> None:
    if json.loads((part / "model" / "model_index.json").read_bytes()).get("copies"):
        raise InputError(
            f"The model in {part} copies its scans, so no further part is trained on it. Start a "
            "new run.dir with more scans, or with lower train.steps and train.validate_every."
        )


@explained()
def _store_config(config: Config, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_run_file(folder / WHOLE_CONFIG, to_yaml(with_absolute_paths(config)))


def train_parts(config: Config, train: Callable[[Config], object]) -> int:
    """Return the status of the first part that does not finish.

    A finished part is opened and closed again, so the same command resumes any of them, and trains
    one further if its number of steps has grown.
    """
    sequencer = Sequencer(config, train)
    group, folder = sequencer.group, Path(sequencer.folder).absolute()
    parts = kind_of(config).parts(config, folder)
    group.on_main(lambda: _require_resumable([part.config for part in parts]))

    def run(part: Part) -> tuple[int, bool]:
        shape = show_shape(part.config.data.shape)
        if group.placement.is_main:
            say(f"Part {parts.index(part) + 1} of {len(parts)}: {part.title}, at {shape}")
        status, is_asked_to_stop = sequencer.run(part.config)
        return status if status in set(ExitStatus) else ExitStatus.CRASHED, is_asked_to_stop

    for part in parts[:-1]:
        status, is_asked_to_stop = run(part)
        if is_asked_to_stop and not status:
            status = ExitStatus.PREEMPTED
            if group.placement.is_main:
                say(f"Stopped. To go on, use run.dir={shlex.quote(str(folder))}.")
        # A job that was refused may have met another one in this folder, whose status stands.
        if group.placement.is_main and status != ExitStatus.BAD_INPUT:
            record_status(folder, status or None, f"See {part.config.run.dir}." if status else "")
        if status:
            return status
        if config.train.stop_early:
            group.on_main(partial(_require_no_copying, Path(str(part.config.run.dir))))
    note_input(Path(str(parts[0].config.run.dir), "split.json"))  # Its process has read the scans.
    group.on_main(lambda: _store_config(config, folder))
    status, _ = run(parts[-1])
    return status
