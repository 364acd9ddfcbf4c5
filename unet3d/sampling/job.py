"""Write numbered samples from an exported model, on one process or several."""

from dataclasses import dataclass
from pathlib import Path

import torch

from unet3d.data.formats.nifti import read_nifti, write_nifti
from unet3d.diffusion.samplers import Sampler
from unet3d.errors import InputError
from unet3d.pictures.montage import montage, save_picture
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import progress_bar
from unet3d.runtime.devices import autocast
from unet3d.runtime.group import Group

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
