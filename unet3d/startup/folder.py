"""Take the run folder, and find out whether there is a run in it to resume."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from unet3d.config.load import read_stored
from unet3d.config.schema import Config
from unet3d.errors import InputError
from unet3d.runtime.group import Group
from unet3d.runtime.run_folder import default_run_dir, lock_run_dir
from unet3d.runtime.watchdog.board import wait_for
from unet3d.runtime.watchdog.client import Watchdog
from unet3d.startup.consistency import require_same_run
from unet3d.training.archive import Archive

_BOARDS = ".watchdog"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    archive: Archive
    resume_step: int | None


def _take(config: Config) -> tuple[str, str]:
    run_dir = Path(config.run.dir).expanduser() if config.run.dir else default_run_dir()
    run_dir = run_dir.absolute()
    if (run_dir / "config.yaml").exists():
        read_stored(run_dir / "config.yaml")  # Another program's folder is left alone.
    lock_run_dir(run_dir)
    shutil.rmtree(run_dir / _BOARDS, ignore_errors=True)
    board = run_dir / _BOARDS / uuid.uuid4().hex
    board.mkdir(parents=True)
    return str(run_dir), str(board)


def open_run_folder(config: Config, group: Group, watchdog: Watchdog) -> RunFolder:
    run_dir, board = map(Path, group.on_main(lambda: _take(config)))

    def require_shared() -> None:
        if not wait_for(board.is_dir, config.watchdog.join_timeout):
            raise InputError(
                f"Rank {group.placement.rank} does not see {run_dir}. Put run.dir on a file "
                "system that every node mounts at the same path."
            )

    group.together(require_shared)
    watchdog.attach(run_dir, board)
    archive = Archive(run_dir, config.train.keep_checkpoints, watchdog.heartbeat)

    def find_resume_step() -> int | None:
        if archive.steps():
            require_same_run(run_dir / "config.yaml", config)
        return archive.newest_whole()

    return RunFolder(run_dir, archive, group.on_main(find_resume_step))
