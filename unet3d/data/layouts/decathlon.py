"""Medical Segmentation Decathlon and nnU-Net: `imagesTr`, `labelsTr` and `dataset.json`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.listing import Listing, note, walk
from unet3d.data.modality import modality_named
from unet3d.data.vocabulary import distinct_names
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version
from unet3d.runtime.upgrades import CURRENT_RULES, ReadingRules
from unet3d.structs import Case, Finding, Modality

ORIGINS, ORIGINS_VERSION = "unet3d", 1  # Our own section of dataset.json.
_CHANNEL = re.compile(r"(.+)_(\d{4})")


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


def _section(description: dict[str, Any], key: str, kind: type) -> Any:
    return description[key] if isinstance(description.get(key), kind) else kind()


def _number(value: object) -> int | None:
    """3, "3", 3.0 and [3] all stand for 3. A longer list is one of nnU-Net's regions."""
    text = str(value[0] if isinstance(value, list) and len(value) == 1 else value).strip()
    found = re.fullmatch(r"(\d{1,5})(\.0*)?", text)
    return int(found[1]) if found else None


def read_labels(description: dict[str, Any]) -> dict[str, int]:
    """The Decathlon maps numbers to names, and nnU-Net names to numbers."""
    listed = dict(enumerate(_section(description, "labels", list)))
    pairs = []
    for key, value in (listed or _section(description, "labels", dict)).items():
        name, number = (key, value) if _number(value) is not None else (value, key)
        if (found := _number(number)) is not None:
            pairs.append((str(name).strip(), found))
    return distinct_names(sorted(pairs, key=lambda pair: pair[1]))


def _volumes(folder: Path, findings: list[Finding]) -> dict[Path, str]:
    """Each volume, with its path in the folder less the extension."""
    return {
        file: (file.parent.relative_to(folder) / f"{stem}_").as_posix()[:-1]
        for _, _, files in (walk(folder, findings) if folder.is_dir() else ())
        for file in files
        if (stem := stem_of(file)) is not None
    }


def _channel_names(description: dict[str, Any]) -> dict[int, str]:
    table = _section(description, "channel_names", dict) or _section(description, "modality", dict)
    numbered = {
        int(key): str(name) for key, name in table.items() if re.fullmatch(r"[0-9]{1,4}", key)
    }
    distinct = distinct_names((name, number) for number, name in sorted(numbered.items()))
    return {number: name for name, number in distinct.items()}


def _by_channel(
    images: dict[Path, str], masks: dict[str, Path], count: int
) -> dict[int, dict[Path, str]] | None:
    """nnU-Net ends each image's name with a channel number. None if these do not."""
    numbered = {file: match for file, stem in images.items() if (match := _CHANNEL.fullmatch(stem))}
    if len(numbered) < len(images) or masks.keys() & images.values():
        return None
    if any(int(match[2]) >= count for match in numbered.values()):
        return None  # These numbers count cases, not channels.
    return {
        number: {file: match[1] for file, match in numbered.items() if int(match[2]) == number}
        for number in range(count)
    }


def _chosen_channels(
    path: Path, names: dict[int, str], modality: Modality, wanted: Sequence[str]
) -> list[int]:
    """The numbers of the `wanted` ones, or else of the first one of this modality."""
    numbers = {name.casefold(): number for number, name in names.items()}
    if unknown := [name for name in wanted if name.casefold() not in numbers]:
        listed = ", ".join(names.values()) or "none"
        raise InputError(f"data.channels: {path} has no channel {unknown[0]!r}. It has {listed}.")
    # CT goes by its exact name alone, as it does in nnU-Net.
    alike = (n for n in names if not modality.is_absolute and modality_named(names[n]) is modality)
    return [numbers[name.casefold()] for name in wanted] or [numbers.get(modality, next(alike, 0))]


def _declared(description: dict[str, Any]) -> set[int] | None:
    regions = (
        each for each in _section(description, "labels", dict).values() if type(each) is list
    )
    in_regions = {_number(value) for region in regions for value in region}
    values = {*read_labels(description).values(), *filter(None, in_regions)}
    return values | {0} if values else None


def read_origins(path: Path, description: dict[str, Any]) -> dict[str, dict[str, str]]:
    """The `patient` and `source` of each case, as `unet3d convert` recorded them."""
    own = _section(description, ORIGINS, dict)
    if own:
        check_version(path, own.get("format_version"), ORIGINS_VERSION)
    return {name: each for name, each in _section(own, "cases", dict).items() if type(each) is dict}


def list_decathlon(
    root: Path,
    rules: ReadingRules = CURRENT_RULES,
    modality: Modality = Modality.CT,
    channels: Sequence[str] = (),
) -> Listing:
    description = read_description(root / "dataset.json")
    listing = Listing("Decathlon or nnU-Net", labels=read_labels(description))
    listing.declared = _declared(description)
    origins = read_origins(root / "dataset.json", description)
    for key, value in _section(description, "labels", dict).items():
        if _number(key) is None and _number(value) is None and not isinstance(value, list):
            found, fix = f"gives the label {key!r} the value {value!r}", "Give it a whole number"
            listing.findings.append(
                Finding("bad-label", str(root / "dataset.json"), found, fix, fatal=False)
            )
    masks = {stem: file for file, stem in _volumes(root / "labelsTr", listing.findings).items()}
    if rules.reads_segment_names:  # Slicer's files end in .seg.nrrd.
        masks = {stem.removesuffix(".seg"): file for stem, file in masks.items()}
    images, names = _volumes(root / "imagesTr", listing.findings), _channel_names(description)
    first, *others = _chosen_channels(root / "dataset.json", names, modality, channels)
    listing.modality, further = modality_named(names.get(first, "")), {}
    if by_channel := _by_channel(images, masks, max(names, default=0) + 1):
        images, listing.channels = by_channel[first], [*names.values()]
        for channel, number in zip(channels[1:], others, strict=True):
            further[channel] = {stem: file for file, stem in by_channel[number].items()}

    present = {stem.rpartition("/")[2] for stem in images.values()}
    for entry in _section(description, "training", list):
        image, label = (
            entry.get(key) if isinstance(entry, dict) else None for key in ("image", "label")
        )
        stem = stem_of(Path(image)) if isinstance(image, str) else None
        if stem is not None and stem not in present:
            found, fix = "is listed in dataset.json but absent", "Restore it, or remove its entry"
            listing.findings.append(Finding("missing", f"{root / str(image)}", found, fix))
        elif stem is not None and isinstance(label, str) and stem_of(Path(label)) in masks:
            masks.setdefault(stem, masks[str(stem_of(Path(label)))])

    for file, stem in images.items():
        name = file.relative_to(root / "imagesTr").as_posix()
        own = {channel: files[stem] for channel, files in further.items() if stem in files}
        case = Case(name, file, images=own, patient=origins.get(stem, {}).get("patient"))
        listing.cases.append(case.with_mask(masks.get(stem)))
        if masks and stem not in masks:
            found, fix = "has no mask in labelsTr", "It trains without one"
            listing.findings.append(Finding("no-mask", str(file), found, fix, fatal=False))
    unused = sorted(set(masks.values()) - {case.mask for case in listing.cases})
    fix = "Name it as its scan is named, without the channel"
    listing.findings += note("unused-mask", unused, "has no scan in imagesTr", fix)
    return listing
