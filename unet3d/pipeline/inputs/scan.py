"""The model's grid, laid in a user's scan or mask as it was in each training scan."""

from collections.abc import Mapping

import numpy as np
import torch

from unet3d.data.findings import show_shape
from unet3d.data.geometry.framing import body_mask
from unet3d.data.geometry.grid import from_ras, to_ras
from unet3d.data.geometry.resample import coverage, interpolated, resample, resample_labels
from unet3d.data.intensity import IntensityScale
from unet3d.data.modality import Units
from unet3d.data.preparation import masks
from unet3d.data.preparation.preprocess import Preprocessing, frame, place_scan
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.cropping import drawn_part
from unet3d.pipeline.inputs.extension import (
    extended,
    lies_beside,
    margins_around,
    margins_for,
    seam,
)
from unet3d.pipeline.inputs.steps import Frame, batch_of_one
from unet3d.pipeline.inputs.reading import Input, checked_scan
from unet3d.runtime.errors import InputError
from unet3d.structs import EXTENDED, MASK, REGION, SCAN, Geometry, Vocabulary, Volume

OWN_MASK = "scan's mask"  # It is kept, and may say where to crop. The model is not shown it.
_TOUCHED = 0.01  # A voxel with this share of a region belongs to it.


class ScanFrame(Frame):
    """The sample is put back on the grid of the first of `images`: the scan, if there is one.

    `label_maps` holds the mask, the region and the scan's own mask, in RAS, where they are given.
    """

    def __init__(
        self,
        images: Mapping[str, Input],
        label_maps: Mapping[str, Volume],
        extension: Mapping[str, float],
        vocabulary: Vocabulary,
        settings: Preprocessing,
        geometry: Geometry,
    ) -> None:
        super().__init__(settings, geometry)
        first, has_scan = next(iter(images.values())), SCAN in images
        self._subject, self._vocabulary = first.subject, vocabulary
        self._stored = first.volume  # On its file's axes, in its file's units.
        self._units = Units()
        self._mask: Volume | None = None  # At full resolution, for the sample's labels.
        self._region: np.ndarray | None = None  # In RAS on the scan's grid, as the next is.
        self._added: np.ndarray | None = None  # The voxels by which the scan is extended.

        mask, region = label_maps.get(MASK), label_maps.get(REGION)
        if has_scan:
            self._stored, self._units = checked_scan(first, settings)
            self._extend(extension, images.get(REGION), region)
        scan = self._units.applied(to_ras(self._stored))
        for name, labels in label_maps.items():
            masks.check_overlap(images[name].subject, labels, scan)
        self._grid = scan.affine, scan.shape
        crop_mask = mask or label_maps.get(OWN_MASK)
        self._aim(scan, crop_mask, has_scan)
        if region and crop_mask and settings.crop_structures and not self._sees(region):
            # A scan's structures may lie too far apart for one view, as two tumours do.
            touched = masks.parts_touching(crop_mask, settings.crop_label, region)
            self._aim(scan, touched or crop_mask, has_scan)

        if has_scan:
            self.tensors[SCAN] = batch_of_one(place_scan(scan, self.affine, settings))
        if region or self._added is not None:
            self._place_region(images.get(REGION), region)
        self._keep_drawn_part(scan, has_scan)
        if mask:
            self._keep_visible_labels(images[MASK].subject, mask)

    def _aim(self, scan: Volume, crop_mask: Volume | None, has_scan: bool) -> None:
        self.affine = frame(self._subject, scan, crop_mask, self.settings, has_scan)[0]
        in_view = Volume(np.empty((1, *self.settings.shape), bool), self.affine)
        self._covered = coverage(in_view, *self._grid)

    def _sees(self, region: Volume) -> bool:
        return not resample_labels(region, *self._grid).voxels[~self._covered].any()

    def _extend(
        self, extension: Mapping[str, float], given: Input | None, region: Volume | None
    ) -> None:
        """Grow the scan as far as is asked, and as far as a region that lies beside it reaches."""
        self._margins = margins_for(self._stored, extension)
        if given and region:
            beyond = margins_around(self._stored, region)
            if lies_beside(self._stored, region):
                self._margins = np.maximum(self._margins, beyond)
            elif (beyond > self._margins).any():
                self.notices.append(
                    f"{given.subject} reaches beyond its scan, and that part is left out. To "
                    "continue the scan there, give --extend."
                )
        if self._margins.any():
            self._stored, added = extended(self._subject, self._stored, self._margins)
            self._added = to_ras(Volume(added, self._stored.affine)).voxels

    def _keep_drawn_part(self, scan: Volume, has_scan: bool) -> None:
        """Beyond the model's view a sample would be air, so it is cut where the body may go on."""
        undrawn = ~self._covered if self._region is None else self._region & ~self._covered
        if has_scan and undrawn.any():
            undrawn &= body_mask(scan.voxels[0], self.settings.modality)
        if not undrawn.any():
            return
        covered, undrawn = (from_ras(v, self._stored.affine)[0] for v in (self._covered, undrawn))
        self.kept = drawn_part(covered, undrawn)
        if not covered[self.kept].size:
            raise InputError(f"{self._subject} lies outside the model's view. Check its header.")
        self.notices.append(
            f"{self._subject} is larger than the model's field of view, so its sample is cropped "
            f"from {show_shape(covered.shape)} to {show_shape(covered[self.kept].shape)} voxels."
        )

    def _keep_visible_labels(self, subject: object, mask: Volume) -> None:
        self._mask = masks.drop_unseen_parts(mask, self.affine, self.settings.shape)
        given, visible = (resample_labels(each, *self._grid).voxels for each in (mask, self._mask))
        is_lost = given != visible
        if self._region is not None:  # Around it, the scan keeps its voxels and its labels.
            is_lost &= self._region
        lost = np.unique(given[is_lost])
        if names := [name for name, value in self._vocabulary.labels.items() if value in lost]:
            self.notices.append(
                f"{subject} has parts of {', '.join(names)} that the model's grid misses. They are "
                "left out of the sample's labels."
            )

    def _place_region(self, given: Input | None, region: Volume | None) -> None:
        self._region = np.zeros(self._covered.shape, bool)
        if given and region:
            self._region = resample_labels(region, *self._grid).voxels > 0
            if not self._region.any():
                raise InputError(
                    f"{given.subject} marks no voxel of its scan. Mark the region with any label."
                )
            if not self._sees(region):
                raise InputError(
                    f"{given.subject} reaches beyond the part of its scan that the model was "
                    "trained on, by data.spacing, data.shape and data.crop. Crop the scan around "
                    "the region."
                )
        if self._added is not None:
            if not (self._added & self._covered).any():
                raise InputError(
                    f"{self._subject} already fills the model's field of view on that side. Crop "
                    "its other end, so that the model sees where it stops."
                )
            self._region |= self._added
            self.tensors[EXTENDED] = torch.ones(1, dtype=torch.bool)
        marked = Volume(self._region.astype(np.uint8), self._grid[0])
        scaled = resample(marked, self.affine, self.settings.shape, IntensityScale((0, 1))).voxels
        shares = (scaled + 1) / 2
        self.tensors[REGION] = torch.from_numpy(shares > _TOUCHED * shares.max())[None]

    @property
    def unseen_share(self) -> float:
        """The share of the scan that lies beyond the model's grid."""
        return float(1 - self._covered.mean())

    def map_on_scan(self, values: np.ndarray) -> Volume:
        """Move a map from the model's grid to the scan's. It is 0 where the model did not look."""
        placed = interpolated(Volume(values, self.affine), *self._grid, beyond=0)
        return Volume(from_ras(placed.voxels, self._stored.affine), self._stored.affine)

    @property
    def output_region(self) -> np.ndarray:
        """The voxels that may change, on the grid that `restore` gives."""
        assert self._region is not None
        return from_ras(self._region, self._stored.affine)

    def on_output_grid(self, labels: Volume) -> np.ndarray:
        placed = resample_labels(labels, *self._grid).voxels
        if self._region is None:  # Beyond the model's view, the sample is then air.
            placed = placed * self._covered
        return from_ras(placed, self._stored.affine)

    def _without_seam(self, made: np.ndarray, added: np.ndarray) -> np.ndarray:
        scale, stored = self.settings.scale, self._stored
        where = from_ras(added & self._covered, stored.affine)
        scan = Volume(self._units.applied(stored).voxels.clip(*scale.window), stored.affine)
        joined = made + where * seam(made, scan, self._margins)
        return scale.as_written(joined.clip(*scale.window))

    def _restored_labels(self, labels: np.ndarray) -> np.ndarray:
        labels = self.on_output_grid(self._mask or Volume(labels, self.affine))
        return labels * np.isin(labels, list(self._vocabulary.labels.values()))

    def restore(self, sample: Sample) -> Sample:
        stored, channels = self._stored, []
        for channel, scale in zip(sample.voxels[:, None], self.settings.scales, strict=True):
            placed = resample(Volume(channel, self.affine), *self._grid, scale)
            channels.append(from_ras(scale.denormalise(placed.voxels), stored.affine))
        if self._added is not None:
            channels[0] = self._without_seam(channels[0], self._added)
        channels[0] = self._units.undone(channels[0])
        if self._region is not None:
            # The wider of the two types holds the scan's own values unchanged.
            channels[0] = np.where(self.output_region, channels[0], stored.voxels)
        labels = None if sample.labels is None else self._restored_labels(sample.labels)
        return Sample(np.concatenate(channels), stored.affine, labels, sample.description)
