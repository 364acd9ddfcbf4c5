"""What lies beside a sample: its JSON record, and its label map."""

from pathlib import Path
from typing import Any

from unet3d.data.formats.files import stem_of
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import NewerFormatError, read_record
from unet3d.runtime.upgrades import upgrade_sample_record

# Version 2 adds `files`, `run` and `derived_from_patient`. Version 3 adds `shown_in`, `labels` and
# `lesion`. Version 4 adds `screen`, and its lesion names no donor.
RECORD_VERSION = 4
RECORDS, LABELS, CHANNELS = "records", "labels", "channels"  # The folders beside samples.
SUBFOLDERS = (RECORDS, LABELS, CHANNELS, "uncertainty")
STRUCTURE_SET = ".rtstruct.dcm"
_LESION = {"centre_mm", "ml", "contrast"}


def read_sample_record(path: Path) -> dict[str, Any]:
    record = read_record(path, RECORD_VERSION)
    kinds: dict[str, Any] = {"files": dict | None, "labels": dict, "shown_in": list}
    is_whole = all(isinstance(record[key], kinds[key]) for key in kinds if key in record)
    if "lesion" in record:
        is_whole &= isinstance(record["lesion"], dict) and record["lesion"].keys() >= _LESION
    if not (is_whole and isinstance(record.get("request"), dict)):
        raise InputError(f"{path} is damaged: it is not a sample's record.")
    return upgrade_sample_record(record, path.stem)


def record_of(sample: Path) -> dict[str, Any]:
    """Return the sample's JSON record, or an empty dict if it is missing or damaged."""
    folder, name = sample.absolute().parent, stem_of(sample) or sample.name
    if folder.name == "imagesTr":
        folder, name = folder.parent, name.removesuffix("_0000")
    elif folder.name in (LABELS, "labelsTr") and (folder.parent / RECORDS).is_dir():
        folder, name = folder.parent, name.removesuffix(STRUCTURE_SET).removesuffix(".dcm")
    try:
        return read_sample_record(folder / RECORDS / f"{name}.json")
    except NewerFormatError:
        raise
    except InputError:
        return {}


def labels_path_of(sample: Path) -> Path:
    """Return where the label map of a NIfTI sample would be, in either layout."""
    folder, stem = sample.absolute().parent, stem_of(sample) or sample.name
    if folder.name == "imagesTr":
        ending = sample.name.removeprefix(stem)
        return folder.parent / "labelsTr" / (stem.removesuffix("_0000") + ending)
    return folder / LABELS / sample.name
