"""Check, cache and split the cohort: one rank on each node does it and tells the others."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from unet3d import build
from unet3d.config.data import cache_folder, preprocessing, volume_cache
from unet3d.config.schema import Config, DataConfig
from unet3d.data import phantom
from unet3d.data.cache import CachedCase
from unet3d.data.cohort import Cohort, read_split, restore_cohort
from unet3d.data.split import assign_sides
from unet3d.data.survey import Survey, survey
from unet3d.data.vocabulary import find_vocabulary
from unet3d.errors import InputError, bullet_list
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.startup.consistency import require_same
from unet3d.startup.folder import RunFolder
from unet3d.structs import Vocabulary


def _draw_phantoms(data: DataConfig, heartbeat: Heartbeat) -> Path:
    depth, height, width = map(max, data.shape, phantom.DEFAULT_SHAPE)
    name = f"phantoms-v{phantom.VERSION}-{data.phantoms}-{depth}x{height}x{width}"
    folder = cache_folder(data) / name
    missing = [i for i in range(data.phantoms) if not phantom.phantom_paths(folder, i)[0].exists()]
    with progress_bar("Drawing phantoms", len(missing), "case") as bar:
        for path in phantom.write_phantoms(folder, missing, 0, (depth, height, width)):
            heartbeat.beat("data", str(path))
            bar.update()
    return folder


def survey_data(config: Config, heartbeat: Heartbeat) -> Survey:
    data, reads = config.data, build.reads(config)
    try:
        root = Path(data.root).expanduser() if data.root else _draw_phantoms(data, heartbeat)
        cache = volume_cache(data)
        found = survey(root, preprocessing(data), cache, lambda file: heartbeat.beat("data", file))
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"{error}. Check data.root and data.cache_dir.") from None
    if "class" in reads:  # A case whose class changes is no longer the one that a run began with.
        for name, case in found.cached.items():
            found.cached[name] = replace(case, digest=f"{case.digest} {case.category}".casefold())
    return found.requiring(reads)


def described(cohort: Cohort, config: Config, found: Survey) -> Cohort:
    """With what the model must know of its labels and classes."""
    reads, names = build.reads(config), found.listing.labels
    vocabulary = find_vocabulary(
        cohort.training, cohort.validation, reads, names, config.data.labels
    )
    crop, crop_label = config.data.crop, found.crop_label
    in_folders = any(case.mask and case.mask.is_dir() for case in found.listing.cases)
    if in_folders and "mask" in reads and preprocessing(config.data).crop_structures:
        if crop not in vocabulary.labels:
            raise InputError(
                f"data.crop: sampling must find {crop!r} in its masks. Add it to data.labels."
            )
        crop_label = vocabulary.labels[crop]
    return replace(cohort, vocabulary=vocabulary, crop_label=crop_label)


def new_cohort(config: Config, found: Survey) -> Cohort:
    errors = [str(finding) for finding in found.errors]
    if errors and config.data.on_error == "stop":
        raise InputError(
            f"{config.data.root} has {len(errors)} problems:\n{bullet_list(errors, len(errors))}\n"
            "Mend them, or leave these cases out with data.on_error=skip."
        )
    for finding in found.findings:
        say(f"{'Skipped' if finding.fatal else 'Warning'}: {finding}")
    sides = assign_sides(found.groups, config.data.validation_fraction, config.seed)
    training, validation = (
        [cached for name, cached in found.cached.items() if sides[name] == side]
        for side in ("training", "validation")
    )
    if not training:
        raise InputError(f"{config.data.root} leaves no usable case to train on.")
    limit = config.data.limit or len(training)
    return described(
        Cohort(training[:limit], [*validation, *training[limit:]], errors), config, found
    )


def _resumed_cohort(config: Config, run: RunFolder, found: Survey) -> Cohort:
    cohort = restore_cohort(read_split(run.path / "split.json"), list(found.cached.values()))
    tested = sum(case.split == "test" for group in found.groups.values() for case in group)
    if (added := len(found.cached) - len(cohort.training) - len(cohort.validation) - tested) > 0:
        say(f"{added} new cases are left out: a run keeps the data that it began with.")
    return described(cohort, config, found)


def prepare_cohort(config: Config, run: RunFolder, group: Group, heartbeat: Heartbeat) -> Cohort:
    def prepare() -> dict[str, Any]:
        found = survey_data(config, heartbeat)
        resumes = run.resume_step is not None
        return asdict(_resumed_cohort(config, run, found) if resumes else new_cohort(config, found))

    heartbeat.beat("data")
    placement = group.placement
    own = group.together(prepare, here=placement.local_rank == 0)[
        placement.rank - placement.local_rank
    ]
    training, validation = (
        [CachedCase(**each) for each in own[side]] for side in ("training", "validation")
    )
    cohort = Cohort(
        training, validation, own["skipped"], Vocabulary(**own["vocabulary"]), own["crop_label"]
    )
    by_name = {
        name: f"{side} {digest}"
        for side, cases in cohort.digests().items()
        for name, digest in cases.items()
    }
    require_same("the data", group.gather(by_name))
    return cohort
