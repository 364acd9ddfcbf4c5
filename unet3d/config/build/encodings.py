"""Fill the cache of a space that is costly to encode into, and fit the space to the cohort."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unet3d.data.cohort.cases import Cohort
from unet3d.data.preparation.cache import CachedCase, load_entry, store_entry
from unet3d.diffusion.spaces.base import Space
from unet3d.pipeline.export import INDEX, read_index
from unet3d.runtime.console import progress_bar
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.layer_heartbeat import beating


def _record_path(case: CachedCase) -> Path:
    return Path(str(case.precomputed_path)).with_suffix(".json")


def _precompute(case: CachedCase, space: Space, device: torch.device) -> None:
    """The mirror image too, since what is encoded cannot be flipped."""
    voxels = torch.from_numpy(case.load())[None].to(device)
    both = torch.cat([space.precompute(side) for side in (voxels, voxels.flip(-1))])
    store_entry(_record_path(case), {}, {".npy": both.cpu().numpy()})


def prepare_space(
    space: Space,
    cohort: Cohort,
    device: torch.device,
    group: Group,
    heartbeat: Heartbeat,
    export: Path | None = None,
) -> tuple[Space, Cohort]:
    """The ranks of each node share the work. If `export` holds a fit, the space keeps that one."""
    placement = group.placement
    if (key := space.to(device).cache_key()) is None:
        return space, cohort
    training, validation = (
        [replace(c, precomputed_path=str(Path(c.path).with_suffix(f".{key}.npy"))) for c in side]
        for side in (cohort.training, cohort.validation)
    )

    def fill() -> None:
        mine = [*training, *validation][placement.local_rank :: placement.local_size]
        missing = [case for case in mine if load_entry(_record_path(case)) is None]
        with progress_bar("Encoding", len(missing), "case", placement.is_main) as bar:
            for case in missing:
                with beating(heartbeat, "data", case.describe()):
                    _precompute(case, space, device)
                bar.update()

    def cached() -> Iterator[np.ndarray]:
        for case in training:
            heartbeat.beat("data", case.describe())
            yield case.load_precomputed(flipped=False)

    def fit() -> dict[str, Any]:
        resumes = export is not None and (export / INDEX).is_file()
        return read_index(export)["space"] if export and resumes else space.fit(cached())

    group.together(fill)
    fitted = space.with_settings(group.on_main(fit))
    return fitted, replace(cohort, training=training, validation=validation)
