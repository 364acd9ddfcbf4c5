"""Write numbered samples from an exported model, on one process or several."""

from dataclasses import dataclass
from pathlib import Path

import diffusers.utils.logging
import torch
from safetensors import SafetensorError

from unet3d.data.formats.nifti import read_nifti, write_nifti
from unet3d.diffusion.samplers import Sampler
from unet3d.errors import InputError, JobError
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import progress_bar
from unet3d.runtime.devices import autocast
from unet3d.runtime.group import Group
from unet3d.sampling.montage import montage, save_picture

_PICTURED = 6


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    count: int
    seed: int
    steps: int | None
    sampler: str | None
    batch_size: int
    overwrite: bool

    def path(self, index: int) -> Path:
        return self.out / f"sample_{self.seed}_{index:04d}.nii.gz"


def find_export(path: Path) -> Path:
    """Accept a run folder or its `model` folder."""
    for folder in (path, path / "model"):
        if (folder / "model_index.json").is_file():
            return folder
    raise InputError(
        f"{path} holds no exported model. Give a run folder that has reached its first "
        "checkpoint, or the `model` folder inside one."
    )


def load_pipeline(path: Path) -> VolumePipeline:
    folder = find_export(path)
    diffusers.utils.logging.disable_progress_bar()
    try:
        return VolumePipeline.from_pretrained(folder, use_safetensors=True)
    except JobError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} is damaged or incomplete: {error} Copy it again.") from None


def _prepare_folder(request: SampleRequest) -> None:
    taken = [path for path in map(request.path, range(request.count)) if path.exists()]
    if taken and not request.overwrite:
        raise InputError(f"{taken[0]} exists. Choose another --out or --seed, or pass --overwrite.")
    try:
        request.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot create {request.out}: {error.strerror}.") from None


def write_samples(
    pipeline: VolumePipeline,
    request: SampleRequest,
    group: Group,
    device: torch.device,
    precision: str,
) -> Path:
    """Write the volumes and a montage of the first few. Return the montage's path."""
    steps = request.steps or pipeline.config["sampling_steps"]
    sampler = request.sampler or pipeline.config["sampler"]
    Sampler(sampler, pipeline.scheduler, steps)  # Refuse bad settings before any writing.
    group.on_main(lambda: _prepare_folder(request))
    pipeline.to(device)
    mine = group.placement.share(request.count)
    batches = [mine[at : at + request.batch_size] for at in range(0, len(mine), request.batch_size)]
    source = pipeline.config["trained_on"]
    with progress_bar("Sampling", len(batches) * steps, "step", group.placement.is_main) as bar:
        for indices in batches:
            with autocast(device, precision):
                volumes = pipeline.sample(
                    indices, seed=request.seed, steps=steps, sampler=sampler, on_step=bar.update
                )
            for index, volume in zip(indices, volumes, strict=True):
                note = f"seed={request.seed} index={index} {sampler}/{steps} from {source}"
                write_nifti(request.path(index), volume, f"SYNTHETIC unet3d {note}")

    group.gather("written")
    picture = request.out / f"montage_{request.seed}.png"
    if group.placement.is_main:
        first = [read_nifti(request.path(index)) for index in range(min(request.count, _PICTURED))]
        save_picture(montage(first, pipeline.geometry.window), picture)
    return picture
