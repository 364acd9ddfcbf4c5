"""The `dataset.json` of the Medical Segmentation Decathlon and of nnU-Net."""

import json
import re
from pathlib import Path
from typing import Any

from unet3d.data.vocabulary import distinct_names
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version

ORIGINS, ORIGINS_VERSION = "unet3d", 1  # Our own section.


def read_description(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        description = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it or remove it.") from None
    if not isinstance(description, dict):
        raise InputError(f"{path} is not a JSON object. Mend it or remove it.")
    return description


def section(description: dict[str, Any], key: str, kind: type) -> Any:
    return description[key] if isinstance(description.get(key), kind) else kind()


def _number(value: object) -> int | None:
    """3, "3", 3.0 and [3] all stand for 3. A longer list is one of nnU-Net's regions."""
    text = str(value[0] if isinstance(value, list) and len(value) == 1 else value).strip()
    found = re.fullmatch(r"(\d{1,5})(\.0*)?", text)
    return int(found[1]) if found else None


def read_regions(description: dict[str, Any]) -> dict[str, list[int]]:
    """Return each label's values if any is a region, which is nnU-Net's word for several."""
    regions = {}
    for name, values in section(description, "labels", dict).items():
        numbers = map(_number, values if isinstance(values, list) else [values])
        regions[name.strip()] = [number for number in numbers if number is not None]
    return regions if any(len(values) > 1 for values in regions.values()) else {}


def _rests_of_regions(description: dict[str, Any], named: set[int]) -> list[tuple[str, int]]:
    """Name each value that no label names after the smallest region that holds it."""
    rests: dict[int, str] = {}
    for name, values in sorted(read_regions(description).items(), key=lambda each: len(each[1])):
        rests = dict.fromkeys(set(values) - named, f"{name}_rest") | rests
    return [(name, value) for value, name in rests.items()]


def read_labels(description: dict[str, Any]) -> dict[str, int]:
    """The Decathlon maps numbers to names, and nnU-Net names to numbers."""
    listed = dict(enumerate(section(description, "labels", list)))
    pairs = []
    for key, value in (listed or section(description, "labels", dict)).items():
        name, number = (key, value) if _number(value) is not None else (value, key)
        if (found := _number(number)) is not None:
            pairs.append((str(name).strip(), found))
    pairs += _rests_of_regions(description, {value for _, value in pairs})
    return distinct_names(sorted(pairs, key=lambda pair: pair[1]))


def read_channel_names(description: dict[str, Any]) -> dict[int, str]:
    table = section(description, "channel_names", dict) or section(description, "modality", dict)
    numbered = {
        int(key): str(name) for key, name in table.items() if re.fullmatch(r"[0-9]{1,4}", key)
    }
    distinct = distinct_names((name, number) for number, name in sorted(numbered.items()))
    return {number: name for name, number in distinct.items()}


def declared_values(description: dict[str, Any]) -> set[int] | None:
    values = set(read_labels(description).values())
    return values | {0} if values else None


def unreadable_labels(description: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in section(description, "labels", dict).items()
        if _number(key) is None and _number(value) is None and not isinstance(value, list)
    }


def read_origins(path: Path, description: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return each case's `patient`, `source` and `split`, as `unet3d convert` recorded them."""
    own = section(description, ORIGINS, dict)
    if own:
        check_version(path, own.get("format_version"), ORIGINS_VERSION)
    return {name: each for name, each in section(own, "cases", dict).items() if type(each) is dict}
