"""Find the cases of a cohort, however it is laid out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.formats.volumes import origin_from, read_mark
from unet3d.data.layouts.decathlon import list_decathlon
from unet3d.data.layouts.folders import list_folders
from unet3d.data.layouts.listing import Listing
from unet3d.data.layouts.manifest import list_manifest
from unet3d.data.layouts.official_split import mark_official_split
from unet3d.data.layouts.pairing import note_twins
from unet3d.data.layouts.patients import link_patients
from unet3d.data.preparation.cache import Cache
from unet3d.runtime.console import no_progress
from unet3d.runtime.errors import InputError
from unet3d.runtime.permissions import note_input
from unet3d.structs import Case, Kind, Modality


def list_cohort(
    root: Path,
    cache: Cache,
    on_folder: Callable[[str], object] = no_progress,
    reads: Mapping[str, Kind] = {},
    modality: Modality = Modality.CT,
    channels: Sequence[str] = (),
    with_test: bool = False,
) -> Listing:
    """List the cases under `root`. The scans are those of `modality`, or of the first channel."""
    note_input(root)
    if is_decathlon := (root / "imagesTr").is_dir():
        listing = list_decathlon(root, modality, channels, with_test)
    elif root.is_dir():
        listing = list_folders(root, cache, on_folder, "class" in reads, modality, channels)
    elif not root.is_file():
        raise InputError(f"{root} is neither a folder nor a file. Point at your scans.")
    elif stem_of(root) is not None:
        listing = Listing("one scan", [Case(root.name, root)])
    else:
        listing = list_manifest(root, cache, reads, channels[:1])
    if not listing.cases and not any(finding.fatal for finding in listing.findings):
        aside = "".join(f"\n{finding}" for finding in listing.findings)
        raise InputError(
            f"{root} holds no scans. unet3d reads .nii, .nii.gz, .hdr/.img, .nrrd, .mha, .mhd and "
            "DICOM; unpack any archives first." + aside
        )
    note_twins(listing)
    for place, case in enumerate(listing.cases):
        on_folder(str(case.image))
        read = partial(read_mark, case.image, case.slices)
        mark = cache.remember(case.slices, "mark", read) if case.slices else read()
        listing.cases[place] = replace(case, origin=origin_from(mark, case.image))
    listing.generated = {case.name for case in listing.cases if case.origin.is_generated}
    link_patients(root, listing)
    if root.is_dir() and listing.cases:
        mark_official_split(root, listing, reads_paths=not is_decathlon)
    return listing
