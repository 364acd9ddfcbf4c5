"""Medical Segmentation Decathlon and nnU-Net: `imagesTr`, `labelsTr` and `dataset.json`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unet3d.data.findings import show_some
from unet3d.data.formats.files import stem_of
from unet3d.data.formats.nifti import volume_count
from unet3d.data.layouts.description import (
    declared_values,
    read_channel_names,
    read_description,
    read_labels,
    read_origins,
    read_regions,
    section,
    unreadable_labels,
)
from unet3d.data.layouts.listing import Listing, note, walk
from unet3d.data.modality import modality_named
from unet3d.data.vocabulary import show_labels
from unet3d.runtime.errors import InputError
from unet3d.structs import SCAN, Case, Finding, Modality

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_AMOS_MR = range(501, 601)  # Its dataset.json calls every case CT.


def _volumes(folder: Path, findings: list[Finding]) -> dict[Path, str]:
    """Each volume, with its path in the folder less the extension."""
    return {
        file: (file.parent.relative_to(folder) / f"{stem}_").as_posix()[:-1]
        for _, _, files in (walk(folder, findings) if folder.is_dir() else ())
        for file in files
        if (stem := stem_of(file)) is not None
    }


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


@dataclass(frozen=True)
class _Parts:
    """Lists a dataset's parts, which are named by how their folders end: Tr, Va and Ts."""

    root: Path
    description: dict[str, Any]
    first: int  # The number of the scans' channel.
    further: dict[str, int]  # Those of the other channels, by their names in the config.
    listing: Listing

    def _masks(self, part: str) -> dict[str, Path]:
        files = _volumes(self.root / f"labels{part}", self.listing.findings)
        # Slicer's files end in .seg.nrrd.
        return {stem.removesuffix(".seg"): file for file, stem in files.items()}

    def _pair_as_listed(self, stems: Sequence[str], masks: dict[str, Path]) -> None:
        """The Decathlon's list of training cases may pair files whose names differ."""
        present, absent = {stem.rpartition("/")[2] for stem in stems}, []
        for entry in section(self.description, "training", list):
            image, label = (
                entry.get(key) if isinstance(entry, dict) else None for key in ("image", "label")
            )
            stem = stem_of(Path(image)) if isinstance(image, str) else None
            if stem is not None and stem not in present:
                absent.append(image)
            elif stem is not None and isinstance(label, str) and stem_of(Path(label)) in masks:
                masks.setdefault(stem, masks[str(stem_of(Path(label)))])
        if absent:
            found = f"lists {len(absent):,} scans that are absent: {show_some(absent, 3)}"
            path, fix = self.root / "dataset.json", "Restore them, or take them off its list"
            self.listing.findings.append(Finding("missing", str(path), found, fix))

    def cases(self, part: str) -> list[Case]:
        folder, findings = self.root / f"images{part}", self.listing.findings
        masks, images = self._masks(part), _volumes(folder, findings)
        names, further = read_channel_names(self.description), {}
        if images and (by_channel := _by_channel(images, masks, max(names, default=0) + 1)):
            images, self.listing.channels = by_channel[self.first], [*names.values()]
            for channel, number in self.further.items():
                further[channel] = {stem: file for file, stem in by_channel[number].items()}
        if part == "Tr":
            self._pair_as_listed(list(images.values()), masks)
        origins, cases = read_origins(self.root / "dataset.json", self.description), []
        for file, stem in images.items():
            own = {channel: files[stem] for channel, files in further.items() if stem in files}
            patient, split = (origins.get(stem, {}).get(key) for key in ("patient", "split"))
            name = file.relative_to(folder).as_posix()
            case = Case(name, file, images=own, patient=patient, split=split)
            if len(names) > 1 and volume_count(file) == len(names):
                self.listing.channels = [*names.values()]
                components = {SCAN: self.first, **self.further}
                case = replace(
                    case, images=dict.fromkeys(self.further, file), components=components
                )
            cases.append(case.with_mask(masks.get(stem)))
            if masks and stem not in masks:
                found, fix = f"has no mask in labels{part}", "It trains without one"
                findings.append(Finding("no-mask", str(file), found, fix, fatal=False))
        unused = sorted(set(masks.values()) - {case.mask for case in cases})
        fix = "Name it as its scan is named, without the channel"
        findings += note("unused-mask", unused, f"has no scan in images{part}", fix)
        return cases


def _add_other_parts(parts: _Parts, with_test: bool) -> None:
    listing, validation = parts.listing, parts.cases("Va")
    if validation:
        listing.cases = [replace(case, split="training") for case in listing.cases]
    others = [replace(case, split="validation") for case in validation]
    if with_test:
        others += [replace(case, split="test") for case in parts.cases("Ts")]
    elif _volumes(parts.root / "imagesTs", []):
        found, fix = "is the test set, which is never trained on", "Give it to --held-out"
        listing.findings += note("test-set", [parts.root / "imagesTs"], found, fix)
    taken = {case.name for case in listing.cases}
    for case in others:
        name = case.image.relative_to(parts.root).as_posix() if case.name in taken else case.name
        listing.cases.append(replace(case, name=name))
        taken.add(name)


def _part_amos(listing: Listing, modality: Modality) -> None:
    """AMOS holds CT and MR side by side, and only their numbers tell them apart."""
    kinds = {}
    for case in listing.cases:
        if found := re.match(r"amos_(\d{4})\.", case.image.name):
            kinds[case.name] = Modality.MR if int(found[1]) in _AMOS_MR else Modality.CT
    if len(set(kinds.values())) > 1 and modality in kinds.values():
        others = [name for name, kind in kinds.items() if kind is not modality]
        listing.cases = [case for case in listing.cases if case.name not in others]
        listing.modality, other = modality, kinds[others[0]]
        found_text, fix = (
            f"is {other.name}, by its number in AMOS",
            f"data.modality={other} uses it",
        )
        listing.findings += note("set-aside", others, found_text, fix)


def _notes(path: Path, description: dict[str, Any], listing: Listing) -> list[Finding]:
    findings = []
    for key, value in unreadable_labels(description).items():
        found = f"gives the label {key!r} the value {value!r}"
        findings += note("bad-label", [path], found, "Give it a whole number")
    if listing.regions:
        found = f"names regions, which overlap. A model learns {show_labels(listing.labels)}"
        findings += note("regions", [path], found, "To learn a whole region, use data.label_names")
    return findings


def list_decathlon(
    root: Path,
    modality: Modality = Modality.CT,
    channels: Sequence[str] = (),
    with_test: bool = False,
) -> Listing:
    path = root / "dataset.json"
    description = read_description(path)
    listing = Listing("Decathlon or nnU-Net", labels=read_labels(description))
    listing.declared, listing.regions = declared_values(description), read_regions(description)
    listing.region_order = section(description, "regions_class_order", list)
    listing.findings += _notes(path, description, listing)
    names = read_channel_names(description)
    first, *others = _chosen_channels(path, names, modality, channels)
    listing.modality = modality_named(names.get(first, ""))
    further = dict(zip(channels[1:], others, strict=True))
    parts = _Parts(root, description, first, further, listing)
    listing.cases = parts.cases("Tr")
    _add_other_parts(parts, with_test)
    _part_amos(listing, modality)
    if not channels and len(listing.channels) > 1:
        found = f"has the channels {', '.join(listing.channels)}, and only {names[first]} is used"
        listing.findings += note("unused-channel", [path], found, "Choose with data.channels")
    return listing
