"""Which samples a command asks for: each one's name, noise and prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unet3d.data.formats.dicom.files import is_dicom
from unet3d.data.formats.files import stem_of
from unet3d.data.formats.records import RECORDS, SUBFOLDERS
from unet3d.data.formats.volumes import read_origin
from unet3d.data.writers.base import Writer
from unet3d.data.writers.dicom import DicomWriter
from unet3d.data.writers.nnunet import NnunetWriter
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.limits import MOST_SAMPLES
from unet3d.runtime.seeding import derive_seed
from unet3d.structs import MASK, SCAN, SOURCE

_DEFAULT_COUNT = 4
_FLAGS = {MASK: "--masks", "scan": "--scans", "region": "--regions", SOURCE: "--sources"}


@dataclass(frozen=True)
class SampleRequest:
    stem: str
    index: int
    prompt: Prompt
    suffix: str = ".nii.gz"
    has_labels: bool = False  # Whether a label map is written with it.
    ending: str = ""  # The part of `stem` that counts the samples of one input.
    is_anonymous: bool = False  # Whether its record leaves its inputs' names out.

    @property
    def files(self) -> dict[str, Path]:
        return {name: path for name, path in self.prompt.inputs.items() if isinstance(path, Path)}


def index_of(name: str) -> int:
    """Choose a sample's noise by its name, so that a further input changes no other sample."""
    return derive_seed(name) % 10**9


def _holds_dicom(folder: Path) -> bool:
    return any(map(is_dicom, folder.glob("[!.]*")))


def _series(path: Path) -> dict[str, Path]:
    """Return the folder if it holds DICOM files, or else those of its subfolders that do."""
    folders = [path] if _holds_dicom(path) else sorted(path.glob("[!.]*/"))
    series = [each for each in folders if _holds_dicom(each)]
    if series and (others := [each for each in folders if each not in series]):
        raise InputError(
            f"{others[0]} holds no DICOM files of its own, as the folders beside it do. Give each "
            "series one folder there, or use `unet3d convert` first."
        )
    return {each.name or each.resolve().name: each for each in series}


def _volumes(flag: str, path: Path) -> dict[str, Path]:
    if not path.exists():
        raise InputError(f"{flag}: {path} does not exist. Give a folder or one file.")
    found: dict[str, Path] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if (stem := stem_of(file)) is not None and not file.name.startswith("."):
            if stem in found:
                raise InputError(f"{flag}: {found[stem]} and {file} have one name. Remove one.")
            found[stem] = file
    if path.is_dir() and flag in (_FLAGS[SCAN], _FLAGS[SOURCE]):
        if not found:
            found = _series(path)
        elif series := [str(each) for each in (path, *path.glob("[!.]*/")) if _holds_dicom(each)]:
            say(
                f"Warning: {flag}: {path} holds volume files, so the DICOM files in these folders "
                f"are left out. Give them to a second command.\n{bullet_list(sorted(series))}"
            )
    if not found:
        raise InputError(f"{flag}: {path} holds no NIfTI, NRRD or MetaImage file of its own.")
    return found


def _partners(flag: str, path: Path, leaders: dict[str, Path]) -> dict[str, Path]:
    """Find each leader's file by name, with or without nnU-Net's channel number.

    If `path` is one file, it serves them all.
    """
    found = _volumes(flag, path)
    if not path.is_dir():
        return dict.fromkeys(leaders, path)
    paired = {stem: found.get(stem) or found.get(stem.removesuffix("_0000")) for stem in leaders}
    if alone := [str(leaders[stem]) for stem, partner in paired.items() if partner is None]:
        raise InputError(f"{flag}: {path} has no file of the same name for:\n{bullet_list(alone)}")
    return {stem: partner for stem, partner in paired.items() if partner}


def list_requests(asked: Prompt, count: int | None, seed: int, out: Path) -> list[SampleRequest]:
    """The paths in `asked` may be folders. Then `count` is for each scan, source or mask."""
    paths = {name: value for name, value in asked.inputs.items() if isinstance(value, Path)}
    lead = next(
        (name for name in ("scan", SOURCE, MASK, *paths) if name in paths and name != "region"),
        None,
    )
    if lead is None:
        indices = range(count or _DEFAULT_COUNT)
        return [SampleRequest(f"sample_{seed}_{index:04d}", index, asked) for index in indices]
    flags = {name: _FLAGS.get(name, f"--input {name}") for name in paths}
    leaders = _volumes(flags[lead], paths[lead])
    if paths[lead].is_dir() and paths[lead].resolve().is_relative_to(out.resolve()):
        # Or the same command again would go on to make samples from its own.
        real = {stem: file for stem, file in leaders.items() if not read_origin(file).is_sample}
        leaders = real or leaders
    files = {name: _partners(flags[name], path, leaders) for name, path in paths.items()}
    if len(leaders) * (count or 1) > MOST_SAMPLES:
        raise InputError(
            f"--count: {count} for each of {len(leaders)} files is more than the {MOST_SAMPLES:,} "
            "samples that one command makes. Lower it."
        )
    endings = [f"_s{copy:03d}" for copy in range(count)] if count and count > 1 else [""]
    return [
        SampleRequest(
            stem + ending,
            index_of(stem + ending),
            replace(asked, inputs={**asked.inputs, **{name: files[name][stem] for name in files}}),
            file.name[len(stem) :] if ".nii" in file.name[len(stem) :].lower() else ".nii.gz",
            ending=ending,
        )
        for stem, file in leaders.items()
        for ending in endings
    ]


def _is_first_channel(file: Path) -> bool:
    """Whether its name ends in nnU-Net's channel, and not in a number that counts cases."""
    if not (stem_of(file) or "").endswith("_0000"):
        return False
    folder = file.absolute().parent
    if folder.name.startswith("images"):
        return not (folder.with_name(folder.name.replace("images", "labels")) / file.name).exists()
    stems = filter(None, map(stem_of, folder.glob("[!.]*")))
    return all(stem.endswith("_0000") for stem in stems) and not read_origin(file).is_sample


def _name_for(writer: Writer, request: SampleRequest) -> str:
    stem, lead = request.stem, request.files.get(SCAN) or request.files.get(SOURCE)
    if isinstance(writer, DicomWriter) and stem.casefold() in SUBFOLDERS:
        return f"{stem}_series"  # A series is a folder, and would take that one's place.
    # An earlier release's sample keeps its name, so that it is not made a second time.
    is_made = (writer.folder / RECORDS / f"{stem}.json").exists()
    if isinstance(writer, NnunetWriter) and lead and _is_first_channel(lead) and not is_made:
        case = (stem_of(lead) or "").removesuffix("_0000")
        return case + stem.removeprefix(f"{case}_0000")
    return stem


def named_for(writer: Writer, requests: Sequence[SampleRequest]) -> list[SampleRequest]:
    """Change the names that do not suit a format. Each sample keeps its noise."""
    return [replace(request, stem=_name_for(writer, request)) for request in requests]
