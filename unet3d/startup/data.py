"""Find, check, cache and split the cohort."""

import os
from pathlib import Path

from unet3d import build
from unet3d.config.schema import Config, DataConfig
from unet3d.data import phantom
from unet3d.data.cache import Cache
from unet3d.data.cohort import Cohort, read_split, restore_cohort
from unet3d.data.discover import find_cases
from unet3d.data.split import held_out
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.startup.consistency import require_same
from unet3d.startup.folder import RunFolder


def cache_folder(data: DataConfig) -> Path:
    if data.cache_dir:
        return Path(data.cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unet3d"


def _phantom_root(config: Config, draws: bool, heartbeat: Heartbeat) -> Path:
    count = config.data.phantoms
    depth, height, width = map(max, config.data.shape, phantom.DEFAULT_SHAPE)
    name = f"phantoms-v{phantom.VERSION}-{count}-{depth}x{height}x{width}"
    folder = cache_folder(config.data) / name
    missing = [i for i in range(count) if not phantom.phantom_paths(folder, i)[0].exists()]
    if draws:
        with progress_bar("Drawing phantoms", len(missing), "case") as bar:
            for path in phantom.write_phantoms(folder, missing, 0, (depth, height, width)):
                heartbeat.beat("data", str(path))
                bar.update()
    return folder / "imagesTr"


def prepare_cohort(config: Config, run: RunFolder, group: Group, heartbeat: Heartbeat) -> Cohort:
    data, leads = config.data, group.placement.local_rank == 0
    heartbeat.beat("data")
    root = Path(data.root).expanduser() if data.root else _phantom_root(config, leads, heartbeat)
    cache = Cache(cache_folder(data) / "volumes", build.preprocessing(data))

    def fill() -> None:
        cases = find_cases(root)
        with progress_bar("Caching", len(cases), "case") as bar:
            for case in cases:
                heartbeat.beat("data", str(case.image))
                cache.get(case)
                bar.update()

    group.together(fill, here=leads)
    cases = [cache.get(case) for case in find_cases(root)]
    require_same("the data", group.gather({each.case.name: each.digest for each in cases}))
    if run.resume_step is not None:
        cohort = restore_cohort(read_split(run.path / "split.json"), cases)
        added = len(cases) - len(cohort.training) - len(cohort.validation)
        if added and group.placement.is_main:
            say(f"{added} new cases are left out: a run keeps the data that it began with.")
        return cohort
    names = held_out([each.case.name for each in cases], data.validation_fraction, config.seed)
    return Cohort(
        [c for c in cases if c.case.name not in names], [c for c in cases if c.case.name in names]
    )
