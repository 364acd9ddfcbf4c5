"""Give a cohort's structures their labels, under the names that the user has chosen."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from unet3d.data.cohort.meanings import with_merged
from unet3d.data.findings import UnusableError
from unet3d.data.formats import slicer
from unet3d.data.formats.dicom.files import open_dataset, parsing
from unet3d.data.formats.dicom.headers import header_of
from unet3d.data.formats.files import reading, stem_of
from unet3d.data.layouts.dicom import skipped_contours, with_structures
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.vocabulary import distinct_names
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, Case, Finding, Structures

Spellings = Mapping[str, Sequence[str]]


def _label_of(name: str, spellings: Spellings) -> str:
    """Case never matters, and `*` stands for any text."""
    for label, own in spellings.items():
        patterns = (".*".join(map(re.escape, each.split("*"))) for each in (label, *own))
        if any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in patterns):
            return label
    return name


def _opened(case: Case, takes_slicer: bool, findings: list[Finding]) -> Case:
    """A mask that a layout found by its file name may turn out to hold named structures."""
    if case.structures or not case.mask or not case.mask.is_file():
        return case
    with reading(case.mask):
        if stem_of(case.mask) is None:
            with parsing(case.mask):
                header = header_of(open_dataset(case.mask, pixels=False))
            if not header.structures:
                found = "is neither a label map nor DICOM with closed contours or segments"
                raise UnusableError("bad-mask", case.mask, found, "Name the scan's mask")
            findings += skipped_contours({case.mask: header})
            return with_structures(case, {case.mask: header})
        names = [name for name, _, _ in slicer.segments_of(case.mask)] if takes_slicer else []
    return replace(case, structures=Structures((case.mask,), (*names,))) if names else case


def _rename_values(listing: Listing, spellings: Spellings) -> None:
    """Apply data.label_names to label maps. Values that share a name become the lowest of them."""
    known = {str(value): value for value in listing.labels.values()} | listing.labels
    numbers = (each for own in spellings.values() for each in own if each.isdecimal())
    known |= {number: int(number) for number in numbers if int(number) < 2**16}
    merged, labels = dict[int, int](), dict(listing.labels)
    for label in spellings:
        values = {value for name, value in known.items() if _label_of(name, spellings) == label}
        if not values:
            raise InputError(
                f"data.label_names: {label} stands for no label of these masks. List its values, "
                f"or some of their names: {', '.join(listing.labels) or 'they have none'}."
            )
        labels = {name: value for name, value in labels.items() if value not in values}
        labels[label] = min(values)
        merged |= dict.fromkeys(sorted(values)[1:], min(values))
    listing.labels = distinct_names(sorted(labels.items(), key=lambda each: each[1]))
    listing.declared = listing.declared and listing.declared | set(labels.values())
    listing.cases = [with_merged(c, merged) if c.mask else c for c in listing.cases]


def _number(listing: Listing, labels: Sequence[str], spellings: Spellings, ranked: bool) -> None:
    values = {label.casefold(): value for value, label in enumerate(labels, 1)}
    lacking: dict[str, list[str]] = {label: [] for label in labels}
    for at, case in enumerate(listing.cases):
        if case.structures is None:
            continue
        named = {n: values.get(_label_of(n, spellings).casefold()) for n in case.structures.names}
        kept = {name: value for name, value in named.items() if value}
        for value, label in enumerate(labels, 1):
            if value not in kept.values():
                lacking[label].append(case.name)
        own = Structures(case.structures.files, (*kept,), (*kept.values(),), ranked)
        images = {name: path for name, path in case.images.items() if kept or name != MASK}
        listing.cases[at] = replace(case, structures=own if kept else None, images=images)
    listing.labels = {label: value for value, label in enumerate(labels, 1)}
    if rare := [f"{label} ({len(cases)})" for label, cases in lacking.items() if cases]:
        cases = sorted({name for names in lacking.values() for name in names})
        shown = ", ".join(rare[:12])
        if len(rare) > 12:
            shown += f" and {len(rare) - 12} more"
        found = f"lacks a structure, which is then background. The cases without each: {shown}"
        fix = "Merge spellings with data.label_names, or choose structures with data.labels"
        listing.findings += note("missing-structure", cases, found, fix)


def label_cohort(
    listing: Listing,
    settings: Preprocessing,
    fixed_labels: Sequence[str] | None = None,
) -> None:
    """Number the listing's structures. A resumed run passes the `fixed_labels` that it had."""
    wanted, spellings = settings.structures, settings.label_names
    # Numbers in data.labels and data.crop are the values in the files, as for any label map.
    by_number = any(map(str.isdecimal, (*wanted, *settings.crop_structures)))
    listed, listing.cases = listing.cases, []
    for case in listed:
        try:
            listing.cases.append(_opened(case, not by_number, listing.findings))
        except UnusableError as error:
            listing.findings.append(error.finding)
    drawn = [case.structures for case in listing.cases if case.structures]
    if not drawn:
        if spellings:
            _rename_values(listing, spellings)
        return
    if plain := next((c.mask for c in listing.cases if c.mask and not c.structures), None):
        raise InputError(
            f"{plain} is a label map, while {drawn[0].files[0]} names its structures, so their "
            "labels cannot be matched. Turn the latter into label maps with `unet3d convert`."
        )
    counts = Counter(_label_of(name, spellings) for each in drawn for name in each.names)
    found = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    for key, names in {"data.label_names": spellings, "data.labels": wanted}.items():
        if unknown := [name for name in names if name.casefold() not in found]:
            raise InputError(
                f"{key}: no case has a structure for {unknown[0]!r}. They have: "
                f"{', '.join(sorted(found.values()))}."
            )
    labels = [found[key] for key in [name.casefold() for name in wanted] or sorted(found)]
    labels = list(fixed_labels or dict.fromkeys(labels))
    listing.structures, listing.declared = labels, None
    _number(listing, labels, spellings, ranked=bool(wanted))
