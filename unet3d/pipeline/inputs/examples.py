"""A user's scan as an example, in the form that training takes, for using a model as a prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unet3d.data.geometry.grid import centred_affine
from unet3d.data.sample import Sample
from unet3d.diffusion.denoiser import Denoiser
from unet3d.pipeline.inputs.given import OWN_MASK, InputReader
from unet3d.pipeline.inputs.placing import with_other_inputs
from unet3d.pipeline.inputs.prompt import Image, Prompt
from unet3d.pipeline.inputs.scan import in_scan
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.runtime.errors import InputError
from unet3d.structs import MASK, SCAN, Batch, Geometry


def place_example(reader: InputReader, inputs: Mapping[str, Any]) -> PlacedInputs:
    """Place a scan, with whichever of the inputs that training reads are given."""
    reader.require_crop_mask(inputs)
    given = dict(inputs)
    if MASK in given and MASK not in reader.conditioner.reads:
        if not (SCAN in given and reader.settings.crop_structures):
            raise InputError("The model neither reads a mask nor crops to one. Leave it out.")
        given[OWN_MASK] = given.pop(MASK)
    read = reader.read(Prompt(given))
    return with_other_inputs(in_scan(read), read)


def as_batch(placed: PlacedInputs) -> Batch:
    inputs = dict(placed.tensors)
    return Batch(inputs.pop(SCAN), (SCAN,), (0,), inputs)


def _voxels_on_grid(scan: Any, geometry: Geometry) -> np.ndarray | None:
    """Return the voxels of an array or a sample that is on the model's grid already, or None."""
    if isinstance(scan, Sample):
        affine = centred_affine(geometry.shape, geometry.spacing)
        scan = scan.voxels if np.allclose(scan.affine, affine, atol=1e-2) else None
    voxels = scan.numpy(force=True) if isinstance(scan, torch.Tensor) else scan
    if not isinstance(voxels, np.ndarray) or voxels.shape[-3:] != geometry.shape:
        return None
    return voxels.reshape(-1, *geometry.shape).astype(np.float32)


def example_of(reader: InputReader, denoiser: Denoiser, scan: Image, mask: Image | None) -> Batch:
    """Return a batch of one. What lies on the model's grid already is not resampled."""
    if denoiser.generates_labels and mask is None:
        mask = scan.labels if isinstance(scan, Sample) else None
        if mask is None:
            raise InputError("This model generates a label map with each scan. Give mask= too.")
    voxels, scales = _voxels_on_grid(scan, reader.geometry), reader.settings.scales
    if (1 if voxels is None else len(voxels)) != len(scales):
        raise InputError(
            f"The model has {len(scales)} channels. Give a sample, or an array of "
            f"{(len(scales), *reader.geometry.shape)} on the model's grid."
        )
    masks = {} if mask is None else {MASK: mask}
    if voxels is None:
        return as_batch(place_example(reader, {SCAN: scan, **masks}))
    images = dict(place_example(reader, masks).tensors) if denoiser.generates_labels else {}
    names = [SCAN, *denoiser.extra_channels]
    for name, scale, channel in zip(names, scales, voxels[:, None], strict=True):
        images[name] = torch.from_numpy(scale.normalise(channel)).float()[None]
    return Batch(images.pop(SCAN), (SCAN,), (0,), images)
