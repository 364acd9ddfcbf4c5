"""What a run says of itself before its first step, so that a wrong set-up shows at once."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from unet3d.config import build
from unet3d.config.schema import Config
from unet3d.data.cohort.cases import Cohort
from unet3d.data.findings import show_shape
from unet3d.data.vocabulary import class_index, names_of
from unet3d.evaluation.history import logged
from unet3d.runtime.plugins import is_own
from unet3d.structs import MASK, Kind
from unet3d.training.schedule import LearningRate

_JUMP = 2


def _recipe(config: Config, steps: int) -> str:
    train, method = config.train, build.blueprint(config).method
    return (
        f"Recipe: {method}; {train.optimizer} "
        f"at {train.lr:g} for {steps:,} steps, with a batch of {train.batch_size} x "
        f"{train.accumulation} a process"
    )


def _flips(cohort: Cohort) -> Iterator[str]:
    used = {*cohort.vocabulary.labels, *cohort.vocabulary.classes}
    if cohort.one_sided:
        yield f"No scan is flipped, since these keep to one side: {', '.join(cohort.one_sided)}."
    elif swapped := [" and ".join(pair) for pair in cohort.twins if used & set(pair)]:
        yield f"A left-right flip also swaps {'; '.join(swapped)}."


def briefing(config: Config, cohort: Cohort, steps: int) -> Iterator[str]:
    source = config.data.root or "procedural PHANTOMS, not real scans"
    yield (
        f"Data: {len(cohort.training)} training and {len(cohort.validation)} validation cases at "
        f"{show_shape(config.data.shape)} from {source}"
    )
    if samples := len(cohort.training) - len(cohort.real_training):
        yield f"{samples} of the training cases are samples, by data.include_samples."
    known = cohort.vocabulary
    labelled = sum(MASK in case.images for case in cohort.training)
    if known.labels and labelled < len(cohort.training):
        yield f"{labelled} training cases have labels. The others teach the scans alone."
    for column in names_of(Kind.CLASS, known.reads):
        counts = Counter(class_index(case.metadata[column], known) for case in cohort.training)
        listed = ", ".join(f"{name} ({counts[at]})" for at, name in enumerate(known.classes))
        yield f"Classes, with their training cases: {listed}"
    if config.data.augment.flip_probability:
        yield from _flips(cohort)
    targets = (str(section.class_name) for section in config.plugins)
    if own := [target for target in targets if not is_own(target)]:
        yield f"Your own classes: {', '.join(own)}"
    yield _recipe(config, steps)


def rate_jump(run: Path, step: int, rate: LearningRate) -> Iterator[str]:
    """Resuming at `step` with more steps to go can undo the decay, and for a while the model."""
    before = next((line["lr"] for line in logged(run, "lr") if line["step"] == step), math.inf)
    if not rate.warmup_steps < step < rate.total_steps or rate.at(step + 1) < _JUMP * before:
        return
    found = f"the learning rate rises from {before:.1g} to {rate.at(step + 1):.1g}"
    if rate.decay == "wsd":
        yield f"On resuming, {found}. It decays again over the last fifth of the steps."
    else:
        yield (
            f"Warning: {found}, because the schedule now spans {rate.total_steps:,} steps. The "
            "model may get worse before it gets better; `unet3d export` keeps a copy. For a run "
            "that you mean to extend, train.lr_schedule=wsd holds the rate until a short decay."
        )
