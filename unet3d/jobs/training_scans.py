"""Trace all the scans that a model has learnt from, through the runs that it builds on."""

from collections.abc import Iterator
from pathlib import Path

from unet3d.config.safeguards import hides_augmentation
from unet3d.config.source_model import SOURCE_KEYS, SourceModel
from unet3d.config.stored import is_part_folder, read_stored, whole_config_file
from unet3d.data.cohort.stored import read_split, scan_digest
from unet3d.data.writers.base import TrainingScans
from unet3d.jobs.trained_run import TrainedRun, run_folder_of
from unet3d.runtime.upgrades import upgrade_data_root


def _sources(run: Path) -> Iterator[tuple[str, Path]]:
    """Yield the models that a run builds on, each with the key that names it."""
    keys = read_stored(run / "config.yaml")
    for key in (*SOURCE_KEYS, "space.autoencoder"):
        if not keys[key] or (key == "space.autoencoder" and keys["space.name"] != "latent"):
            continue
        path = upgrade_data_root(keys[key], run)
        if key != "train.init_from" and is_part_folder(path):  # The run may have moved.
            own = (run.parent if is_part_folder(run) else run) / path.name
            path = own if own.is_dir() else path
        yield key, path


def _retraining(run: Path) -> list[str]:
    file = whole_config_file(run)
    keys, words = read_stored(file), [f"experiment={file}"]
    words += [f"{key}=null" for key in SOURCE_KEYS if keys[key]]
    if keys["data.include_samples"]:
        words.append("data.include_samples=false")
    if hides_augmentation(keys):
        words.append("data.augment.tell_model=true")
    return words


def lineage(own: Path) -> tuple[list[Path], str | None]:
    """Return this run and all that it builds on, and why there may be more, if there may."""
    runs, gap = [own.resolve()], None
    for run in runs:  # It grows as sources are found.
        for key, path in _sources(run):
            source = SourceModel(path)
            if source.run and path.exists():
                runs += [source.run] * (source.run not in runs)
            # An autoencoder from elsewhere only decodes, and phantoms are nobody.
            elif key != "space.autoencoder" and source.learnt_from() != {"phantoms"}:
                gap = f"its {key}, {path}, is gone or lies in no run folder"
    return runs, gap


def training_scans(trained: TrainedRun) -> TrainingScans:
    if (own := run_folder_of(trained.path)) is None:
        return TrainingScans()
    runs, gap = lineage(own)
    splits = [read_split(run) for run in runs]
    return TrainingScans(
        trained.identity,
        {name for split in splits for name in split.training},
        {scan_digest(digest) for split in splits for digest in split.training.values()},
        {name for split in splits for name in split.samples},
        gap,
        _retraining(own),
    )
