"""Keep each scan on the side of the split that it had in the run that this one starts from."""

from pathlib import Path

from unet3d.config.schema import Config
from unet3d.config.source_model import SourceModel
from unet3d.config.stored import read_stored
from unet3d.data.cohort.restore import successors
from unet3d.data.cohort.stored import read_split, scan_digest
from unet3d.data.cohort.survey import Survey
from unet3d.runtime.console import say
from unet3d.runtime.errors import bullet_list


def inherited_sides(config: Config, found: Survey) -> dict[str, str]:
    """Return the sides that the parent gave to these scans, whatever they are now called."""
    if not config.train.init_from:
        return {}
    if (folder := SourceModel(Path(config.train.init_from).expanduser()).run) is None:
        say("Warning: train.init_from is not in a run, so its training scans are unknown.")
        return {}
    split = read_split(folder).sides
    held_out = read_stored(folder / "config.yaml")["data.limit"] is None
    sides = (
        ("validation", "training")
        if held_out and config.data.validation_fraction
        else ("training",)
    )
    inherited = {
        name: side
        for side in sides
        for cases in successors(split[side], found).values()
        for name in cases
    }
    # A copy of a training scan has been learnt too, whatever its name.
    by_scan = {scan_digest(digest): side for side in sides for digest in split[side].values()}
    for name, case in found.cached.items():
        if side := by_scan.get(scan_digest(case.digest)):
            inherited[name] = side
    if len(inherited) == len(found.cached) and "training" not in inherited.values():
        return {}  # This run is made of the parent's held-out scans alone.
    if inherited:
        say(f"{len(inherited)} scans keep the side of the split that they had in {folder}.")
    return inherited


def warn_of_leaks(inherited: dict[str, str], validation: list[str]) -> None:
    if leaked := [name for name in validation if inherited.get(name) == "training"]:
        say(
            "Warning: train.init_from was trained on these held-out scans, so their scores will "
            f"be too good:\n{bullet_list(leaked, 5)}"
        )
