"""Lay a grid at the model's spacing over the whole of a source image."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from nibabel.affines import from_matvec

from unet3d.data.geometry.framing import Box, spacing_for, target_affine
from unet3d.data.geometry.grid import centred_affine, spacing_of, to_ras
from unet3d.data.geometry.resample import coverage, resample, resample_labels
from unet3d.data.modality import Units
from unet3d.data.preparation.preprocess import Preprocessing, as_declared, in_units, place_image
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.given import GivenInputs
from unet3d.pipeline.inputs.steps import Crop, PlacedInputs, Relabel, Rescale, Step, batch_of_one
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import SLICE_OFFSETS, SOURCE, Shape, Tensors, Volume

_THINNEST = 1.25  # A source's slices must be this many times as thick as the model's.
_USUAL = 1.25  # A thickness within this factor of the trained one needs no warning.


@dataclass(frozen=True)
class _Clear(Step):
    """Turn into air whatever the source does not cover."""

    covered: np.ndarray
    settings: Preprocessing

    def undo(self, sample: Sample) -> Sample:
        voxels = sample.voxels.copy()
        for channel, scale in zip(voxels, self.settings.scales, strict=True):
            channel[~self.covered[0]] = np.clip(scale.padding_value, *scale.window)
        labels = None if sample.labels is None else sample.labels * self.covered
        return replace(sample, voxels=voxels, labels=labels)


def _as_shape(sizes: np.ndarray) -> Shape:
    depth, height, width = sizes.astype(int).tolist()
    return depth, height, width


def _rotation_to_axial(source: Volume) -> np.ndarray:
    """Return the rotation, as an affine, that makes the source's slices axial."""
    rotation, rest = np.linalg.qr(source.affine[:3, :3])
    return from_matvec((rotation * np.sign(np.diag(rest))).T)


def over_source(given: GivenInputs) -> PlacedInputs:
    """The grid is padded to at least the model's size, and the sample loses that padding again.

    A model that undoes a degradation works along the source's own axes, and answers in its units.
    """
    opened, settings, geometry = given.opened[SOURCE], given.settings, given.geometry
    subject, stored, degradation = (
        opened.subject,
        opened.volume,
        given.conditioner.source_degradation,
    )
    if degradation and not opened.is_in_units:
        stored = as_declared(stored, settings)
    source = in_units(SOURCE, subject, stored, settings)
    given.require_overlap(source)
    rotation = _rotation_to_axial(source) if degradation else np.eye(4)
    axial = Volume(source.voxels, rotation @ source.affine)

    whole, tolerance = Box.whole(axial), settings.spacing_tolerance if settings.spacing else 0.0
    spacing = spacing_for(axial, geometry.spacing, tolerance)
    sizes = np.maximum(np.ceil(whole.extent(axial) / spacing - 0.01), 1)
    require_holdable(f"{subject}, at the model's spacing,", _as_shape(sizes))
    output = rotation.T @ target_affine(axial, whole, _as_shape(sizes), spacing), _as_shape(sizes)
    settings = replace(settings, shape=_as_shape(np.maximum(sizes, geometry.shape)))
    corner = ((settings.shape - sizes) // 2).astype(int)
    affine = output[0] @ from_matvec(np.eye(3), -corner[::-1])

    steps: list[Step] = []
    if given.kept_labels is not None:
        steps.append(Relabel(resample_labels(given.kept_labels, *output).voxels))
    if degradation:
        steps.append(Rescale(Units.of(to_ras(stored), settings.modality)))
    unpadded = tuple(map(slice, corner, corner + output[1]))
    steps += [_Clear(coverage(source, *output), settings), Crop(unpadded)]

    notices: list[str] = []
    if degradation and degradation.thickness:
        thick, thin = spacing_of(source.affine)[0], spacing[0]
        notices += _thickness_notices(subject, thick, thin, degradation.thickness)
        tensors = _thick_slices(axial, rotation @ affine, settings)
    else:
        tensors = {SOURCE: batch_of_one(place_image(SOURCE, subject, source, affine, settings))}
        if degradation and not np.allclose(spacing_of(source.affine), spacing, rtol=0.002):
            sides = " x ".join(f"{each:.5g}" for each in geometry.spacing)
            notices.append(
                f"{subject} is resampled to the model's voxels of {sides} mm. That smooths its "
                "noise, and the model may then smooth too much. Train at its spacing."
            )
    return PlacedInputs(affine, settings.shape, tensors, steps, notices)


def _thickness_notices(subject: object, thick: float, thin: float, trained: float) -> list[str]:
    if thick < _THINNEST * thin:
        raise InputError(
            f"{subject} has axial slices of {thick:.3g} mm, and the model makes ones of "
            f"{thin:.3g} mm from ones of {trained * thin:.3g} mm. Give a thicker scan."
        )
    if 1 / _USUAL < thick / thin / trained < _USUAL:
        return []
    return [
        f"{subject} has slices of {thick:.3g} mm, and the model learnt from ones of "
        f"{trained * thin:.3g} mm. Train one with condition.thickness={thick / thin:.2g}."
    ]


def _thick_slices(source: Volume, affine: np.ndarray, settings: Preprocessing) -> Tensors:
    """Keep an axial source's own slices, and say where each of the grid's lies among them."""
    thick, (thin, height, width) = spacing_of(source.affine)[0], spacing_of(affine)
    shape = (source.shape[0], *settings.shape[1:])
    slices = centred_affine(shape, (thick, height, width))
    middle = source.affine @ [*(np.array(source.shape[::-1]) - 1) / 2, 1]
    slices[:3, 3] = [*affine[:2, 3], slices[2, 3] + middle[2]]
    centres = slices[2, 3] + thick * np.arange(shape[0])
    offsets = (affine[2, 3] + thin * np.arange(settings.shape[0]) - centres[:, None]) / thick
    return {
        SOURCE: batch_of_one(resample(source, slices, shape, settings.scale)),
        SLICE_OFFSETS: torch.from_numpy(offsets).float()[None],
    }
