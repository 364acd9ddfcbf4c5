"""Bring what an earlier release stored up to the current formats.

Each reader calls one function here, so that no other code needs to know of older versions.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unet3d.origin import Origin

Record = dict[str, Any]


def upgrade_split(record: Record) -> Record:
    """Version 1 has no `structures`, and version 2 no `samples`. Version 3 may lack `twins`.

    Before version 3, other readers named the cases and took their digests. Only the data itself can
    bring those up to date, which `data.cohort.restore.match_cases` does.
    """
    absent: Record = {"structures": None, "samples": [], "twins": None, "one_sided": []}
    return absent | record | {"is_outdated": "reading_rules" not in record}


def upgrade_utility_settings(settings: Record) -> Record:
    """Release 0.2 did not record which labels its segmenters' flips took for sided."""
    return {"twins": [], "one_sided": [], **settings}


def upgrade_sample_record(record: Record, name: str) -> Record:
    """`name` is the sample's. Version 1 has no checksums, so its `files` is None."""
    request = record["request"]
    if "derived_from_patient" not in record:
        # Version 1 called a sample synthetic even if it was made from a scan.
        is_derived = bool(request.get("scan"))
        record = {"files": None, **record, "derived_from_patient": is_derived}
        record["is_mismarked"] = is_derived
    if "shown_in" not in record:
        # Versions 1 and 2 did not list these, and each had one name.
        maps = [f"uncertainty/{name.rpartition('_s')[0]}_{kind}" for kind in ("mean", "deviation")]
        shown_in = [f"montage_{request.get('seed')}.png", *(f"{each}.nii.gz" for each in maps)]
        record = {**record, "shown_in": shown_in}
    # Before version 4, a screen that missed warped copies ran only on request.
    screen = {"result": "not screened", "why": "an earlier release made it"}
    return {"labels": {}, "is_mismarked": False, "screen": screen, **record}


def upgrade_origin(text: str, find_record: Callable[[], Record]) -> Origin:
    """Read a header's mark. A mark of version 1 says too little, so its record completes it.

    Without that record, the sample counts as following a patient's mask, and whatever a model
    makes from it counts as derived from a patient.
    """
    origin = Origin.from_mark(text)
    if origin.is_confirmed or not origin.is_sample:
        return origin
    record = find_record()
    request = record.get("request", {})
    if (str(request.get("seed")), request.get("index")) != (origin.seed, origin.index):
        return origin
    return replace(
        origin,
        voxels="derived" if record["derived_from_patient"] else origin.voxels,
        follows_patient=bool(request.get("mask") or request.get("region")),
        is_confirmed=True,
    )


def upgrade_progress(progress: Record) -> Record:
    """Versions 1 and 2 kept the best score in `best_loss`, with 25 or more added for copying."""
    progress = dict(progress)
    if progress.pop("best_by_score", False) and (score := progress.pop("best_loss")) is not None:
        copies = score > 25
        is_best = progress["best_step"] == progress["step"]
        progress |= {"best_score": score, "best_copies": copies, "copies": copies and is_best}
    return progress


def upgrade_export_index(record: Record) -> Record:
    """Version 1 names no classes, channels, modality or step. Version 2 has no `copies`."""
    older = {"network": None, "channels": None, "modality": "ct", "step": None, "copies": False}
    return older | record


def upgrade_data_root(stored: str, run: Path) -> Path:
    """Release 0.1 stored `data.root` as it was typed, often relative to a folder above the run."""
    root = Path(stored).expanduser()
    places = (folder / root for folder in (Path(), *run.absolute().parents))
    return next(filter(Path.exists, places), root)


def labels_of_weights(found: dict[str, int], exported: Mapping[str, int]) -> dict[str, int]:
    """Return the labels that a resumed run's weights fit.

    Release 0.1 lost a label whose name was taken, so its export may have fewer than are `found`.
    """
    if not found or len(exported) in (0, len(found)):
        return found
    return dict(sorted(exported.items(), key=lambda label: label[1]))


def settings_for_digest(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the arguments that release 0.1 lacked, if unset, so that its models keep their names."""
    unset = [("predicted_channels", 0), ("intensity", None)]
    return {key: value for key, value in config.items() if (key, value) not in unset}
