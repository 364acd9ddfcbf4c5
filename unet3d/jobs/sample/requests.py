"""Which samples a command asks for: each one's name, noise and prompt."""

from dataclasses import dataclass, replace
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.formats.volumes import read_origin
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.limits import MOST_SAMPLES
from unet3d.runtime.seeding import derive_seed
from unet3d.structs import MASK, SOURCE

_DEFAULT_COUNT = 4
_FLAGS = {MASK: "--masks", "scan": "--scans", "region": "--regions", SOURCE: "--sources"}


@dataclass(frozen=True)
class SampleRequest:
    stem: str
    index: int
    prompt: Prompt
    suffix: str = ".nii.gz"
    has_labels: bool = False  # Whether a label map is written with it.

    @property
    def files(self) -> dict[str, Path]:
        return {name: path for name, path in self.prompt.inputs.items() if isinstance(path, Path)}


def _volumes(flag: str, path: Path) -> dict[str, Path]:
    if not path.exists():
        raise InputError(f"{flag}: {path} does not exist. Give a folder or one file.")
    found: dict[str, Path] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if (stem := stem_of(file)) is not None and not file.name.startswith("."):
            if stem in found:
                raise InputError(f"{flag}: {found[stem]} and {file} have one name. Remove one.")
            found[stem] = file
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
            # By name, so that a further file in the folder changes no other sample.
            derive_seed(stem + ending) % 10**9,
            replace(asked, inputs={**asked.inputs, **{name: files[name][stem] for name in files}}),
            file.name[len(stem) :] if ".nii" in file.name[len(stem) :].lower() else ".nii.gz",
        )
        for stem, file in leaders.items()
        for ending in endings
    ]
