"""A source image: onto a grid at the model's spacing that covers all of it."""

from dataclasses import replace

import numpy as np
import torch
from nibabel.affines import from_matvec

from unet3d.data import masks
from unet3d.data.framing import Box, spacing_for, target_affine
from unet3d.data.grid import centred_affine, spacing_of, to_ras
from unet3d.data.modality import Units
from unet3d.data.preprocess import Preprocessing, as_declared, in_units, place_image
from unet3d.data.prompts import Prompt, open_image, plain_inputs
from unet3d.data.resample import coverage, resample, resample_labels
from unet3d.data.sample import Sample
from unet3d.data.vocabulary import label_indices, names_of, require_known
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import MASK, SLICE_OFFSETS, SOURCE, Geometry, Kind, Shape, Vocabulary, Volume

_THINNEST = 1.25  # In the model's slices.
_USUAL = 1.25  # A thickness within this factor of the trained one needs no warning.


def _shape(sizes: np.ndarray) -> Shape:
    depth, height, width = sizes.astype(int).tolist()
    return depth, height, width


def _upright(source: Volume) -> np.ndarray:
    """The rotation, as an affine, that makes its slices axial."""
    rotation, rest = np.linalg.qr(to_ras(source).affine[:3, :3])
    return from_matvec((rotation * np.sign(np.diag(rest))).T)


class SourceInputs:
    """The grid is at least as large as the model's. `finish` cuts that padding off again.

    A model that `restores` its source works along that one's axes, and answers in its units. If it
    was trained on slices of some `thickness`, it gets the source's own slices.
    """

    def __init__(
        self,
        prompt: Prompt,
        settings: Preprocessing,
        geometry: Geometry,
        vocabulary: Vocabulary,
        restores: bool = False,
        thickness: float | None = None,
    ) -> None:
        given = prompt.inputs
        self.tensors, self.notices = plain_inputs(given, vocabulary), list[str]()
        subject, stored = open_image(SOURCE, given[SOURCE], geometry, settings.trust)
        if restores and not isinstance(given[SOURCE], np.ndarray | torch.Tensor | Sample):
            stored = as_declared(stored, settings)
        source = in_units(SOURCE, subject, stored, settings)
        self._units = Units.of(to_ras(stored), settings.modality) if restores else Units()
        self._rotation = _upright(source) if restores else np.eye(4)
        source = self._turned(source)
        whole = Box.whole(source)
        tolerance = settings.spacing_tolerance if settings.spacing else 0.0
        spacing = spacing_for(source, geometry.spacing, tolerance)
        sizes = np.maximum(np.ceil(whole.extent(source) / spacing - 0.01), 1)
        require_holdable(f"{subject}, at the model's spacing,", _shape(sizes))
        self._affine = target_affine(source, whole, _shape(sizes), spacing)
        self._covered = coverage(source, self._affine, _shape(sizes))
        self.shape = _shape(np.maximum(sizes, geometry.shape))
        corner = ((self.shape - sizes) // 2).astype(int)
        self._inside = (slice(None), *map(slice, corner, corner + _shape(sizes)))
        affine = self._affine.copy()
        affine[:3, 3] -= affine[:3, :3] @ corner[::-1]
        self._settings = settings = replace(settings, shape=self.shape)

        if thickness:
            self._place_slices(subject, source, affine, thickness)
        else:
            self._keep(SOURCE, place_image(SOURCE, subject, source, affine, settings))
            if restores and not np.allclose(spacing_of(source.affine), spacing, 0.002):
                sides = " x ".join(f"{each:.5g}" for each in geometry.spacing)
                self.notices.append(
                    f"{subject} is resampled to the model's voxels of {sides} mm. That smooths "
                    "its noise, and the model may then smooth too much. Train at its spacing."
                )
        for name in set(names_of(Kind.IMAGE, vocabulary.reads)) - {SOURCE}:
            path, stored = open_image(name, given[name], geometry, settings.trust)
            image = self._turned(in_units(name, path, stored, settings))
            self._keep(name, place_image(name, path, image, affine, settings))
        if MASK in given:
            path, stored = open_image(MASK, given[MASK], geometry, settings.trust)
            mask = self._turned(to_ras(masks.as_labels(path, stored)))
            require_known(path, masks.label_values(mask), vocabulary)
            masks.check_overlap(path, mask, source)
            on_grid = resample_labels(mask, affine, self.shape).voxels
            self.tensors[MASK] = torch.from_numpy(label_indices(on_grid, vocabulary))[None]

    def _turned(self, image: Volume) -> Volume:
        return Volume(image.voxels, self._rotation @ image.affine)

    def _keep(self, name: str, image: Volume) -> None:
        self.tensors[name] = torch.from_numpy(image.voxels).float()[None]

    def _place_slices(
        self, subject: object, source: Volume, affine: np.ndarray, trained: float
    ) -> None:
        thick, (thin, *in_plane) = spacing_of(source.affine)[0], spacing_of(affine)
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
        shape = (source.shape[0], *self.shape[1:])
        slices = centred_affine(shape, (thick, in_plane[0], in_plane[1]))
        middle = source.affine @ [*(np.array(source.shape[::-1]) - 1) / 2, 1]
        slices[:3, 3] = [*affine[:2, 3], slices[2, 3] + middle[2]]
        self._keep(SOURCE, resample(source, slices, shape, self._settings.scale))
        centres = slices[2, 3] + thick * np.arange(shape[0])
        offsets = (affine[2, 3] + thin * np.arange(self.shape[0]) - centres[:, None]) / thick
        self.tensors[SLICE_OFFSETS] = torch.from_numpy(offsets).float()[None]

    def finish(self, sample: Sample) -> Sample:
        """What the source does not cover is air."""
        voxels = sample.voxels[self._inside].copy()
        for channel, scale in zip(voxels, self._settings.scales, strict=True):
            channel[~self._covered[0]] = np.clip(scale.padding_value, *scale.window)
        labels = None if sample.labels is None else sample.labels[self._inside] * self._covered
        voxels[0] = self._units.undone(voxels[0])
        return Sample(voxels, self._rotation.T @ self._affine, labels, sample.description)
