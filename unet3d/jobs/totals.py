"""What a whole job takes, over all its parts: steps, epochs, hours, disk, and time for a sample."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from unet3d.checks.planner.job import JobPlan, Stage
from unet3d.checks.planner.plan import Planner
from unet3d.checks.planner.speed import compute_seconds
from unet3d.config import build
from unet3d.config.data import volume_cache
from unet3d.config.schema import Config
from unet3d.data.cohort.split import assign_sides, group_cases
from unet3d.data.layouts import list_cohort
from unet3d.jobs.propose.length import (
    IMPORT_SECONDS,
    checkpoint_estimate,
    counted_costs,
    run_seconds,
)
from unet3d.runtime.console import aligned
from unet3d.runtime.memory import GIB
from unet3d.structs import Modality
from unet3d.training.state import Progress

_ASSUMED_SCANS = 100
_BYTES_A_WEIGHT, _BYTES_A_CACHED_VOXEL = 4, 2


@dataclass(frozen=True)
class Scans:
    training: int
    held_out: int
    are_assumed: bool


def count_scans(config: Config) -> Scans:
    """List the scans without reading their voxels, so an unusable one counts too."""
    data = config.data
    root = Path(data.root).expanduser() if data.root else None
    if root and root.exists():
        modality, channels = Modality(data.modality), data.channels or ()
        cases = list_cohort(root, volume_cache(data), modality=modality, channels=channels).cases
        groups = group_cases(cases, ())
        sides = [*assign_sides(groups, data.validation_fraction, config.split_seed).values()]
        training, held_out, are_assumed = sides.count("training"), sides.count("validation"), False
    else:
        are_assumed = bool(root) or not data.phantoms
        count = _ASSUMED_SCANS if are_assumed else data.phantoms
        held_out = round(count * data.validation_fraction)
        training = count - held_out
    return Scans(max(min(training, data.limit or training), 1), held_out, are_assumed)


@dataclass(frozen=True)
class Part:
    """Times are None for a card whose speed is unknown."""

    name: str
    steps: int
    epochs: float  # As `train.epochs` counts them: one example, or one patch, of each scan.
    hours: float | None
    sample_seconds: float | None
    run_bytes: int
    cache_bytes: int
    timing: str  # Where the times come from.


def _run_bytes(config: Config, parameters: int, steps: int) -> int:
    """The latest checkpoints, the best one and the export."""
    train = config.train
    exported = 1 + config.keeps_guide
    in_checkpoint = 1 + exported + (2 if train.optimizer == "adamw" else 1)
    checkpoints = min(math.ceil(steps / train.checkpoint_every), train.keep_checkpoints + 1)
    return _BYTES_A_WEIGHT * parameters * (checkpoints * in_checkpoint + exported)


def _part(name: str, stage: Stage, planner: Planner, scans: Scans) -> Part:
    config, plan, processes = stage.config, stage.plan, planner.target.processes
    train, data, blueprint = config.train, config.data, planner.blueprint(config)
    steps = build.learning_rate(train, Progress(), scans.training, processes).total_steps
    compute, timing = compute_seconds(config, plan, planner)
    hours = sample_seconds = None
    if compute is not None:
        costs = counted_costs(config, compute, plan.communication_seconds)
        costs = replace(costs, checkpoint=checkpoint_estimate(plan.parameters))
        seconds = run_seconds(config, replace(train, steps=steps), costs, scans.held_out)
        if train.minutes and seconds > 60 * train.minutes:  # The clock ends it first.
            steps, seconds = math.ceil(steps * 60 * train.minutes / seconds), 60 * train.minutes
        hours = (IMPORT_SECONDS + seconds) / 3600
        passes = (1 + config.keeps_guide) * (1 + (config.condition.guidance != 1))
        denoising = config.diffusion.sampling_steps * passes if blueprint.samples else 0
        sample_seconds = denoising * costs.sampling_step
    epochs = steps * train.batch_size * train.accumulation * processes / scans.training
    images = len(data.channels or [None]) + len(blueprint.conditioner.needs)
    voxels = (scans.training + scans.held_out) * images * math.prod(data.shape)
    cache_bytes = 0 if name == "Autoencoder" else _BYTES_A_CACHED_VOXEL * voxels  # It is shared.
    run_bytes = _run_bytes(config, plan.parameters, steps)
    return Part(name, steps, epochs, hours, sample_seconds, run_bytes, cache_bytes, timing)


class Totals:
    """`jobs` are a model's parts, or else the one job."""

    def __init__(self, config: Config, jobs: Sequence[JobPlan], planner: Planner) -> None:
        self.scans, self.parts = count_scans(config), list[Part]()
        for number, job in enumerate(jobs):
            if job.autoencoder:
                self.parts.append(_part("Autoencoder", job.autoencoder, planner, self.scans))
            name = f"Stage {number}" if len(jobs) > 1 else "Model"
            self.parts.append(_part(name, job.training, planner, self.scans))

    @property
    def whole(self) -> Part:
        def total(field: str) -> Any:
            values = [getattr(part, field) for part in self.parts]
            return None if None in values else sum(values)

        fields = ("steps", "epochs", "hours", "sample_seconds", "run_bytes", "cache_bytes")
        timing = ", and ".join(dict.fromkeys(part.timing for part in self.parts))
        return Part(name="In all", timing=timing, **{field: total(field) for field in fields})

    def as_json(self) -> dict[str, Any]:
        parts = [asdict(part) for part in self.parts]
        return asdict(self.whole) | {"scans": asdict(self.scans), "parts": parts}

    def __str__(self) -> str:
        def shown(value: float | None) -> str:
            return "unknown" if value is None else f"{value:,.2f}"

        rows = [["", "Steps", "Epochs", "Hours", "Seconds a sample", "Disk: run", "Disk: cache"]]
        for part in [*self.parts, self.whole] if len(self.parts) > 1 else self.parts:
            counts = [f"{part.steps:,}", f"{part.epochs:,.0f}"]
            times = [shown(part.hours), shown(part.sample_seconds)]
            sizes = [f"{size / GIB:.2f} GiB" for size in (part.run_bytes, part.cache_bytes)]
            rows.append([part.name, *counts, *times, *sizes])
        scans = f"This is for {self.scans.training} training scans"
        if self.scans.are_assumed:
            scans += ", an assumed number, since data.root names none"
        notes = [
            f"{scans}. Training ends sooner if the model copies them or stops gaining.",
            f"Times are {self.whole.timing}. They leave out reading scans and screening samples.",
        ]
        return "\n".join([*aligned(rows), *notes])
