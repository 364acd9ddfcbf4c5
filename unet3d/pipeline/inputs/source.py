"""A grid at the model's spacing that covers the whole of a source image."""

from dataclasses import replace

import numpy as np
import torch
from nibabel.affines import from_matvec

from unet3d.data.geometry.framing import Box, spacing_for, target_affine
from unet3d.data.geometry.grid import centred_affine, spacing_of, to_ras
from unet3d.data.geometry.resample import coverage, resample, resample_labels
from unet3d.data.modality import Units
from unet3d.data.preparation import masks
from unet3d.data.preparation.preprocess import Preprocessing, as_declared, in_units, place_image
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.steps import Frame, batch_of_one
from unet3d.pipeline.inputs.reading import Input
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import SLICE_OFFSETS, SOURCE, Degradation, Geometry, Shape, Volume

_THINNEST = 1.25  # A source's slices must be this many times as thick as the model's.
_USUAL = 1.25  # A thickness within this factor of the trained one needs no warning.


def _as_shape(sizes: np.ndarray) -> Shape:
    depth, height, width = sizes.astype(int).tolist()
    return depth, height, width


def _rotation_to_axial(source: Volume) -> np.ndarray:
    """Return the rotation, as an affine, that makes the source's slices axial."""
    rotation, rest = np.linalg.qr(to_ras(source).affine[:3, :3])
    return from_matvec((rotation * np.sign(np.diag(rest))).T)


class SourceFrame(Frame):
    """The grid is padded to at least the model's size, and `restore` cuts that padding off.

    A model that undoes a `degradation` works along the source's own axes, and answers in its units.
    """

    def __init__(
        self,
        given: Input,
        degradation: Degradation | None,
        settings: Preprocessing,
        geometry: Geometry,
    ) -> None:
        super().__init__(settings, geometry)
        subject, stored = given.subject, given.volume
        self._units, self._rotation = Units(), np.eye(4)
        if degradation and not given.is_in_units:
            stored = as_declared(stored, settings)
        source = in_units(SOURCE, subject, stored, settings)
        if degradation:
            self._units = Units.of(to_ras(stored), settings.modality)
            self._rotation = _rotation_to_axial(source)
        self._source = source = self.oriented(source)

        whole = Box.whole(source)
        tolerance = settings.spacing_tolerance if settings.spacing else 0.0
        spacing = spacing_for(source, geometry.spacing, tolerance)
        sizes = np.maximum(np.ceil(whole.extent(source) / spacing - 0.01), 1)
        output_shape = _as_shape(sizes)
        require_holdable(f"{subject}, at the model's spacing,", output_shape)
        self._grid = target_affine(source, whole, output_shape, spacing), output_shape
        self._covered = coverage(source, *self._grid)

        self.settings = replace(settings, shape=_as_shape(np.maximum(sizes, geometry.shape)))
        corner = ((self.settings.shape - sizes) // 2).astype(int)
        self._unpadded = (slice(None), *map(slice, corner, corner + output_shape))
        self.affine = self._grid[0].copy()
        self.affine[:3, 3] -= self.affine[:3, :3] @ corner[::-1]

        if degradation and degradation.thickness:
            self._place_thick_slices(subject, degradation.thickness)
            return
        placed = place_image(SOURCE, subject, source, self.affine, self.settings)
        self.tensors[SOURCE] = batch_of_one(placed)
        if degradation and not np.allclose(spacing_of(source.affine), spacing, rtol=0.002):
            sides = " x ".join(f"{each:.5g}" for each in geometry.spacing)
            self.notices.append(
                f"{subject} is resampled to the model's voxels of {sides} mm. That smooths its "
                "noise, and the model may then smooth too much. Train at its spacing."
            )

    def oriented(self, image: Volume) -> Volume:
        return Volume(image.voxels, self._rotation @ image.affine)

    def require_overlap(self, subject: object, mask: Volume) -> None:
        masks.check_overlap(subject, self.oriented(mask), self._source)

    def _place_thick_slices(self, subject: object, trained: float) -> None:
        """Keep the source's own slices, and say where each of the frame's lies among them."""
        source, affine, size = self._source, self.affine, self.settings.shape
        thick = spacing_of(source.affine)[0]
        thin, *in_plane = spacing_of(affine)
        if thick < _THINNEST * thin:
            raise InputError(
                f"{subject} has axial slices of {thick:.3g} mm, and the model makes ones of "
                f"{thin:.3g} mm from ones of {trained * thin:.3g} mm. Give a thicker scan."
            )
        if not 1 / _USUAL < thick / thin / trained < _USUAL:
            self.notices.append(
                f"{subject} has slices of {thick:.3g} mm, and the model learnt from ones of "
                f"{trained * thin:.3g} mm. Train one with condition.thickness={thick / thin:.2g}."
            )
        shape = (source.shape[0], *size[1:])
        slices = centred_affine(shape, (thick, in_plane[0], in_plane[1]))
        middle = source.affine @ [*(np.array(source.shape[::-1]) - 1) / 2, 1]
        slices[:3, 3] = [*affine[:2, 3], slices[2, 3] + middle[2]]
        self.tensors[SOURCE] = batch_of_one(resample(source, slices, shape, self.settings.scale))
        centres = slices[2, 3] + thick * np.arange(shape[0])
        offsets = (affine[2, 3] + thin * np.arange(size[0]) - centres[:, None]) / thick
        self.tensors[SLICE_OFFSETS] = torch.from_numpy(offsets).float()[None]

    def on_output_grid(self, labels: Volume) -> np.ndarray:
        return resample_labels(self.oriented(labels), *self._grid).voxels

    def restore(self, sample: Sample) -> Sample:
        """What the source does not cover becomes air."""
        voxels = sample.voxels[self._unpadded].copy()
        for channel, scale in zip(voxels, self.settings.scales, strict=True):
            channel[~self._covered[0]] = np.clip(scale.padding_value, *scale.window)
        voxels[0] = self._units.undone(voxels[0])
        labels = None if sample.labels is None else sample.labels[self._unpadded] * self._covered
        return Sample(voxels, self._rotation.T @ self._grid[0], labels, sample.description)
