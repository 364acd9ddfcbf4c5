"""Check, cache and split the cohort: one rank on each node does it and tells the others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from unet3d.config import build
from unet3d.config.data import cache_folder, preprocessing, volume_cache
from unet3d.config.schema import Config, DataConfig
from unet3d.data import phantom
from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.restore import MatchedSplit, match_cases, restore_cohort
from unet3d.data.cohort.split import assign_sides
from unet3d.data.cohort.stored import SPLIT, read_split
from unet3d.data.cohort.survey import Survey, survey
from unet3d.data.findings import by_cause, problems_in
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.positions import MOST_MASKS, positions_in
from unet3d.data.stream.sides import find_sides
from unet3d.data.vocabulary import find_vocabulary, name_labels
from unet3d.data.writers.folds import sides_by_folds, sides_in_fold
from unet3d.jobs import lineage
from unet3d.jobs.consistency import require_same
from unet3d.jobs.train.folder import RunFolder
from unet3d.jobs.train.run_files import write_run_file
from unet3d.pipeline.export import INDEX, read_index
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.permissions import note_input
from unet3d.runtime.upgrades import labels_of_weights
from unet3d.structs import MASK, Kind, Vocabulary


def _draw_phantoms(data: DataConfig, reads: Mapping[str, Kind], heartbeat: Heartbeat) -> Path:
    finest = (size * factor for size, factor in zip(data.shape, data.pooling, strict=True))
    depth, height, width = map(max, finest, phantom.DEFAULT_SHAPE)
    name = f"phantoms-v{phantom.VERSION}-{data.phantoms}-{depth}x{height}x{width}"
    folder = cache_folder(data) / name
    missing = [i for i in range(data.phantoms) if not phantom.phantom_paths(folder, i)[0].exists()]
    with progress_bar("Drawing phantoms", len(missing), "case") as bar:
        for path in phantom.write_phantoms(folder, missing, 0, (depth, height, width)):
            heartbeat.beat("data", str(path))
            bar.update()
    has_numbers = Kind.NUMBER in reads.values()
    return phantom.write_ages(folder, data.phantoms, 0) if has_numbers else folder


def survey_data(config: Config, heartbeat: Heartbeat, run: Path | None = None) -> Survey:
    """`run` is the folder of a run that has started, and so has fixed its labels."""
    data, needs = config.data, build.blueprint(config).case_needs()
    reads = needs["reads"]
    stored = read_split(run) if run else None
    if stored and data.mask_alignment == "auto":  # It accepted its masks. Digests show any change.
        data = replace(data, mask_alignment="world")
    try:
        root = Path(data.root).expanduser() if data.root else _draw_phantoms(data, reads, heartbeat)
        beat = partial(heartbeat.beat, "data")
        return survey(
            root,
            preprocessing(data),
            volume_cache(data),
            beat,
            stored=stored,
            include_samples=data.include_samples,
            **needs,
        )
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"{error}. Check data.root and data.cache_dir.") from None


def matched_split(run: Path, found: Survey) -> MatchedSplit:
    """Return a run's split as its data reads today, and say what reads differently."""
    matched = match_cases(read_split(run), found)
    if matched.changes:
        say(
            f"Warning: an earlier release began {run}, and its data now reads differently:\n"
            f"{bullet_list(matched.changes)}\nIt goes on with the data as it reads now."
        )
    return matched


def described(cohort: Cohort, config: Config, found: Survey) -> Cohort:
    """Add the cohort's labels, classes and patients."""
    reads, names = build.blueprint(config).reads(), found.listing.labels
    vocabulary = find_vocabulary(
        cohort.training, cohort.validation, reads, names, config.data.labels
    )
    crop, crop_label = config.data.crop, found.crop_label
    in_folders = any(case.mask and case.mask.is_dir() for case in found.listing.cases)
    if in_folders and vocabulary.labels and preprocessing(config.data).crop_structures:
        if crop not in vocabulary.labels:
            raise InputError(
                f"data.crop: sampling must find {crop!r} in its masks. Add it to data.labels."
            )
        crop_label = vocabulary.labels[crop]
    label_names = name_labels(cohort.training, names) if vocabulary.labels else {}
    cohort = replace(cohort, patients=found.group_names(), label_names=label_names)
    cohort = replace(cohort, structures=found.listing.structures)
    return replace(cohort, vocabulary=vocabulary, crop_label=crop_label)


def with_sides(cohort: Cohort, config: Config) -> Cohort:
    """Add the labels and classes that a flip must swap, and those that rule flips out."""
    vocabulary, masks = cohort.vocabulary, []
    labelled = [case for case in cohort.real_training if MASK in case.images and vocabulary.labels]
    for case in labelled[:: len(labelled) // MOST_MASKS + 1]:
        mask = case.load_mask()
        assert mask is not None
        masks.append(positions_in(mask[0], case.load()[0], case.spacing))
    twins, one_sided = find_sides(cohort.label_names, vocabulary.classes, masks)
    if build.blueprint(config).patches_prefer == "labels":  # It draws one label, not its twin.
        twins, one_sided = [], one_sided + [name for pair in twins for name in pair]
    used = {*vocabulary.labels, *vocabulary.classes}
    return replace(cohort, twins=twins, one_sided=[name for name in one_sided if name in used])


def _sides(config: Config, found: Survey, inherited: Mapping[str, str]) -> dict[str, str]:
    data, seed = config.data, config.split_seed
    if data.fold is None:
        folds = sides_by_folds(found.root, found.groups, data.validation_fraction, seed)
        return assign_sides(found.groups, data.validation_fraction, seed, {**folds, **inherited})
    return sides_in_fold(Path(data.root or "").expanduser(), data.fold)


def _warn_of_parted_patients(found: Survey, sides: Mapping[str, str]) -> None:
    """A user's own fold, or the split that a run began with, may ignore who is who."""
    parted = [
        ", ".join(case.name for case in group)
        for group in found.groups.values()
        if {"training", "validation"} <= {sides.get(case.name) for case in group}
    ]
    if parted:
        say(
            "Warning: these are one patient's scans, on both sides of the split, so the held-out "
            f"scores will be too good:\n{bullet_list(parted, 5)}"
        )


def new_cohort(config: Config, found: Survey) -> Cohort:
    if found.errors and config.data.on_error == "stop":
        raise problems_in(config.data.root, found.errors)
    if found.listing.census:
        say(f"DICOM: {found.listing.census}.")
    for finding in by_cause(found.findings):
        say(f"{'Skipped' if finding.fatal else 'Warning'}: {finding}")
    inherited, errors = lineage.inherited_sides(config, found), [*map(str, found.errors)]
    sides = _sides(config, found, inherited)
    _warn_of_parted_patients(found, sides)
    training, validation = (
        [cached for name, cached in found.cached.items() if sides.get(name) == side]
        for side in ("training", "validation")
    )
    if not training and found.listing.test_marks.keys() >= found.cached.keys() and found.cached:
        raise InputError(
            f"{config.data.root} holds only a test set, which is never trained on. Point "
            "data.root at the training scans."
        )
    if not training:
        raise InputError(f"{config.data.root} leaves no usable case to train on.")
    if limit := config.data.limit:
        patients = found.group_names()
        training, rest = training[:limit], training[limit:]
        trained = {patients[case.name] for case in training}
        validation += [c for c in rest if patients[c.name] not in trained and not c.is_generated]
    lineage.warn_of_leaks(inherited, [case.name for case in validation])
    if inherited and config.data.validation_fraction and not validation:
        say("Warning: train.init_from was trained on every scan, so none is held out.")
    return with_sides(described(Cohort(training, validation, errors), config, found), config)


def _without_test_cases(cohort: Cohort, tested: set[str]) -> Cohort:
    """They stay in split.json, so that samples are still screened for copies of them."""
    seen = [case.name for case in (*cohort.training, *cohort.validation) if case.name in tested]
    if not seen:
        return cohort
    training, validation = (
        [case for case in side if case.name not in tested]
        for side in (cohort.training, cohort.validation)
    )
    outcome = "It goes on without them" if training else "It has no others to go on with"
    say(
        f"Warning: this run has used {len(seen)} cases of the test set:\n"
        f"{bullet_list([f'{name} is marked test' for name in seen])}\n{outcome}. For a model that "
        "has never seen them, start a new run.dir."
    )
    return replace(cohort, training=training or cohort.training, validation=validation)


def _resumed_cohort(config: Config, run: RunFolder, found: Survey, is_main: bool) -> Cohort:
    matched = matched_split(run.path, found)
    split = matched.split
    cohort = restore_cohort(split, found)
    sides = {name: side for side, names in split.sides.items() for name in names}
    _warn_of_parted_patients(found, sides)
    moved, tested, added = [], set[str](), 0
    for group in found.groups.values():
        marked = {case.split for case in group}
        for case in group:
            if "test" in marked:
                tested.add(case.name)
            elif case.name not in sides:
                added += 1
            elif sides[case.name] == "training" and "validation" in marked:
                moved.append(f"{case.name} is marked validation, and is still trained on")
    if moved:
        say(
            f"Warning: a run keeps its first split:\n{bullet_list(moved)}\n"
            "The model has already seen them. To keep them out, start a new run.dir."
        )
    if added and not config.data.limit:
        say(f"{added} new cases are left out: a run keeps the data that it began with.")
    if dropped := len(split.validation) - len(cohort.validation):
        say(f"Warning: {dropped} of the run's held-out cases are samples, and no longer validate.")
    cohort = described(cohort, config, found)
    if (twins := split.twins) is None:
        twins, _ = find_sides(cohort.label_names, cohort.vocabulary.classes, masks=[])
    cohort = replace(cohort, twins=twins, one_sided=split.one_sided)
    # The entry of a lost case stays on record, since the model has learnt from it.
    if is_main and matched.changes and not matched.lost:
        upgraded = replace(split, twins=twins, structures=cohort.structures)
        write_run_file(run.path / SPLIT, upgraded.text())
    if (run.path / "model" / INDEX).is_file():
        exported = read_index(run.path / "model").get("vocabulary", {}).get("labels", {})
        labels = labels_of_weights(cohort.vocabulary.labels, exported)
        cohort = replace(cohort, vocabulary=replace(cohort.vocabulary, labels=labels))
    return _without_test_cases(cohort, tested)


def prepare_cohort(config: Config, run: RunFolder, group: Group, heartbeat: Heartbeat) -> Cohort:
    def prepare() -> dict[str, Any]:
        resumes = run.resume_step is not None
        found = survey_data(config, heartbeat, run.path if resumes else None)
        if resumes:
            return asdict(_resumed_cohort(config, run, found, group.placement.rank == 0))
        return asdict(new_cohort(config, found))

    heartbeat.beat("data")
    placement = group.placement
    own = group.together(prepare, here=placement.local_rank == 0)[
        placement.rank - placement.local_rank
    ]
    training, validation = (
        [CachedCase(**each) for each in own[side]] for side in ("training", "validation")
    )
    note_input(*(Path(case.source) for case in (*training, *validation)))  # On every rank.
    rebuilt = {"training": training, "validation": validation}
    cohort = Cohort(**own | rebuilt | {"vocabulary": Vocabulary(**own["vocabulary"])})
    by_name = {
        name: f"{side} {digest}"
        for side, cases in cohort.digests().items()
        for name, digest in cases.items()
    }
    require_same("the data", group.gather(by_name))
    return cohort
