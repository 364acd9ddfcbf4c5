"""Lay the model's grid in a user's scan or mask, as it lay in each training scan."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from unet3d.data.findings import show_shape
from unet3d.data.geometry.framing import body_mask
from unet3d.data.geometry.grid import MUCH_COARSER, from_ras, spacing_of, to_ras
from unet3d.data.geometry.resample import coverage, resample, resample_labels
from unet3d.data.intensity import IntensityScale
from unet3d.data.modality import Units
from unet3d.data.preparation import masks
from unet3d.data.preparation.preprocess import frame
from unet3d.pipeline.inputs import extension
from unet3d.pipeline.inputs.cropping import drawn_part
from unet3d.pipeline.inputs.given import OWN_MASK, GivenInputs
from unet3d.pipeline.inputs.reading import checked_scan
from unet3d.pipeline.inputs.steps import (
    Crop,
    Grid,
    Paste,
    PlacedInputs,
    Relabel,
    Reorient,
    Resample,
    Rescale,
    Step,
    applied,
    batch_of_one,
)
from unet3d.runtime.errors import InputError
from unet3d.structs import EXTENDED, MASK, REGION, SCAN, Shape, Volume

_TOUCHED = 0.01  # A voxel with this share of a region belongs to it.


@dataclass(frozen=True)
class _View:
    """Where the model's grid lies in a RAS scan."""

    grid: Grid  # The scan's.
    affine: np.ndarray  # The model's grid's.
    covered: np.ndarray  # The voxels of the scan that the model sees.

    @classmethod
    def of(cls, scan: Volume, affine: np.ndarray, shape: Shape) -> "_View":
        grid = scan.affine, scan.shape
        return cls(grid, affine, coverage(Volume(np.empty((1, *shape), bool), affine), *grid))

    def on_scan(self, labels: Volume) -> np.ndarray:
        return resample_labels(labels, *self.grid).voxels

    def sees(self, region: Volume) -> bool:
        return not self.on_scan(region)[~self.covered].any()


def in_scan(given: GivenInputs) -> PlacedInputs:
    """The sample is put back on the grid of the first input: the scan, if there is one."""
    first, settings, has_scan = (
        next(iter(given.opened.values())),
        given.settings,
        SCAN in given.opened,
    )
    stored, units = checked_scan(first, settings) if has_scan else (first.volume, Units())
    notices: list[str] = []
    margins, added = _margins(given, stored, notices), None
    if margins.any():
        stored, added = extension.extended(first.subject, stored, margins)
    rescale, reorient = Rescale(units), Reorient(stored.affine)
    scan = applied([rescale, reorient], stored)
    given.require_overlap(scan)

    view = _aim(given, first.subject, scan)
    region = _region(given, first.subject, view, to_ras(added).voxels if added else None)
    resampling, tensors = Resample(view.grid, view.affine, settings), {}
    if has_scan:
        tensors[SCAN] = batch_of_one(resampling.apply(scan))
    if region is not None:
        tensors[REGION] = _on_model_grid(region, view, settings.shape)

    # A sample takes these from the last to the first.
    steps: list[Step] = [*_cropping(given, first.subject, scan, view, region, reorient, notices)]
    if region is not None:
        steps.append(Paste(stored.voxels, from_ras(region, stored.affine)))
    steps.append(rescale)
    if added:
        drawn = added.voxels & from_ras(view.covered, stored.affine)
        steps.append(extension.Join(rescale.apply(stored), margins, drawn, settings.scale))
        tensors[EXTENDED] = torch.ones(1, dtype=torch.bool)
    steps += [reorient, *_relabelling(given, view, region, notices), resampling]

    if max(np.divide(spacing_of(view.affine), spacing_of(scan.affine))) >= MUCH_COARSER:
        sizes = " x ".join(f"{each:.2g}" for each in given.geometry.spacing[::-1])
        notices.append(
            f"The model's voxels, of about {sizes} mm, are much larger than its inputs', so what "
            "it draws is interpolated, and has no finer detail. For that, train a cascade: "
            "`unet3d audit --cascade`."
        )
    return PlacedInputs(view.affine, settings.shape, tensors, steps, notices)


def _margins(given: GivenInputs, stored: Volume, notices: list[str]) -> np.ndarray:
    """Grow the scan as far as is asked, and as far as a region that lies beside it reaches."""
    margins = extension.margins_for(stored, given.prompt.extension)
    if region := given.label_maps.get(REGION):
        beyond = extension.margins_around(stored, region)
        if extension.lies_beside(stored, region):
            return np.maximum(margins, beyond)
        if (beyond > margins).any():
            notices.append(
                f"{given.opened[REGION].subject} reaches beyond its scan, and that part is left "
                "out. To continue the scan there, give --extend."
            )
    return margins


def _aim(given: GivenInputs, subject: object, scan: Volume) -> _View:
    settings, maps = given.settings, given.label_maps

    def around(mask: Volume | None) -> _View:
        affine, _ = frame(subject, scan, mask, settings, SCAN in given.opened)
        return _View.of(scan, affine, settings.shape)

    mask, region = maps.get(MASK) or maps.get(OWN_MASK), maps.get(REGION)
    view = around(mask)
    if region and mask and settings.crop_structures and not view.sees(region):
        # A scan's structures may lie too far apart for one view, as two tumours do.
        return around(masks.parts_touching(mask, settings.crop_label, region) or mask)
    return view


def _region(
    given: GivenInputs, subject: object, view: _View, added: np.ndarray | None
) -> np.ndarray | None:
    """Return the voxels of the scan that may change, or None if all may."""
    if added is not None and not (added & view.covered).any():
        raise InputError(
            f"{subject} already fills the model's field of view on that side. Crop its other end, "
            "so that the model sees where it stops."
        )
    if (region := given.label_maps.get(REGION)) is None:
        return added
    marked, name = view.on_scan(region) > 0, given.opened[REGION].subject
    if not marked.any():
        raise InputError(f"{name} marks no voxel of its scan. Mark the region with any label.")
    if not view.sees(region):
        raise InputError(
            f"{name} reaches beyond the part of its scan that the model was trained on, by "
            "data.spacing, data.shape and data.crop. Crop the scan around the region."
        )
    return marked if added is None else marked | added


def _on_model_grid(region: np.ndarray, view: _View, shape: Shape) -> torch.Tensor:
    marked = Volume(region.astype(np.uint8), view.grid[0])
    shares = (resample(marked, view.affine, shape, IntensityScale((0, 1))).voxels + 1) / 2
    return torch.from_numpy(shares > _TOUCHED * shares.max())[None]


def _cropping(
    given: GivenInputs,
    subject: object,
    scan: Volume,
    view: _View,
    region: np.ndarray | None,
    reorient: Reorient,
    notices: list[str],
) -> Iterator[Crop]:
    """Beyond the model's view a sample would be air, so it is cut where the body may go on."""
    undrawn = ~view.covered if region is None else region & ~view.covered
    if SCAN in given.opened and undrawn.any():
        undrawn &= body_mask(scan.voxels[0], given.settings.modality)
    if not undrawn.any():
        return
    covered, undrawn = (from_ras(each, reorient.affine)[0] for each in (view.covered, undrawn))
    spans = drawn_part(covered, undrawn)
    if not covered[spans].size:
        raise InputError(f"{subject} lies outside the model's view. Check its header.")
    notices.append(
        f"{subject} is larger than the model's field of view, so its sample is cropped from "
        f"{show_shape(covered.shape)} to {show_shape(covered[spans].shape)} voxels."
    )
    yield Crop(spans)


def _relabelling(
    given: GivenInputs, view: _View, region: np.ndarray | None, notices: list[str]
) -> Iterator[Relabel]:
    """Yield the steps that keep the scan's own labels, and the followed mask's full resolution."""
    labels, gives_labels = given.conditioner.vocabulary.labels, given.conditioner.gives_labels
    shown = view.covered if region is None else True  # Without a region, the rest becomes air.
    if given.kept_labels is not None:
        kept = view.on_scan(given.kept_labels) * shown
        if not gives_labels:
            notices.append(
                "The samples keep their scans' labels. Where the model changes the anatomy, those "
                "no longer fit."
            )
        elif region is not None and not kept[~region].any():
            notices.append(
                "A mask has no label outside its region, so whatever its scan shows there is "
                "background. If the scan has labels of its own, add them to the mask."
            )
        yield Relabel(kept, region)
    elif gives_labels and region is not None:
        notices.append(
            "Outside the region, the labels are the model's guess. To keep the scans' own, give "
            "--masks."
        )
    if gives_labels and (mask := given.label_maps.get(MASK)):
        visible = view.on_scan(masks.drop_unseen_parts(mask, view.affine, given.settings.shape))
        is_lost = (view.on_scan(mask) != visible) & (True if region is None else region)
        lost = np.unique(view.on_scan(mask)[is_lost])
        if names := [name for name, value in labels.items() if value in lost]:
            notices.append(
                f"{given.opened[MASK].subject} has parts of {', '.join(names)} that the model's "
                "grid misses. They are left out of the sample's labels."
            )
        yield Relabel(visible * shown * np.isin(visible, list(labels.values())))
