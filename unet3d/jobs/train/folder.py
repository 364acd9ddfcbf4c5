"""Take the run folder, and find out whether there is a run in it to resume."""

from dataclasses import dataclass
from pathlib import Path

from unet3d.config.schema import Config
from unet3d.config.stored import read_stored
from unet3d.jobs.consistency import require_same_run
from unet3d.jobs.train.run_files import note_run_files, require_run_or_room
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import FolderLock, default_run_dir
from unet3d.runtime.group import Group
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.watchdog.board import wait_for
from unet3d.runtime.watchdog.client import Watchdog
from unet3d.training.checkpointer import Checkpointer


@dataclass(frozen=True)
class RunFolder:
    path: Path
    checkpointer: Checkpointer
    resume_step: int | None
    lock: FolderLock | None  # Rank 0 has it.

    def withdraw(self) -> bool:
        """Remove the folder if this job created it and then never began. Return whether it did."""
        has_begun = (self.path / "config.yaml").exists()
        if self.lock is None or self.path not in self.lock.created or has_begun:
            return False
        (self.path / "status.json").unlink(missing_ok=True)
        self.lock.release()
        return True


def open_run_folder(config: Config, group: Group, watchdog: Watchdog) -> RunFolder:
    lock = None

    def take() -> tuple[str, str]:
        nonlocal lock
        folder = Path(config.run.dir).expanduser() if config.run.dir else default_run_dir()
        require_run_or_room(folder := folder.absolute())
        if (folder / "config.yaml").exists():
            read_stored(folder / "config.yaml")  # A later release's run is left alone.
        lock = claim_folder(folder, "run.dir", ["checkpoints", "samples", "model"])
        note_run_files(folder)
        return str(folder), str(lock.new_board())

    run_dir, board = map(Path, group.on_main(take))

    def require_shared() -> None:
        if not wait_for(board.is_dir, config.watchdog.join_timeout):
            raise InputError(
                f"Rank {group.placement.rank} does not see {run_dir}. Put run.dir on a file "
                "system that every node mounts at the same path."
            )

    group.together(require_shared)
    watchdog.attach(run_dir, board)
    checkpointer = Checkpointer(run_dir, config.train.keep_checkpoints, watchdog.heartbeat)

    def find_resume_step() -> int | None:
        if checkpointer.steps():
            require_same_run(run_dir / "config.yaml", config)
        return checkpointer.newest_whole()

    return RunFolder(run_dir, checkpointer, group.on_main(find_resume_step), lock)
