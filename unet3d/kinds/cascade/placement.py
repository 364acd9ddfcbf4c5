"""A frame for super-resolution: a coarse scan's own field of view, at a cascade's final spacing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unet3d.data.geometry.framing import Box, spacing_for, target_affine
from unet3d.data.geometry.grid import spacing_of, subdivided
from unet3d.data.geometry.resample import resample, resample_labels
from unet3d.data.preparation import masks
from unet3d.data.preparation.preprocess import Preprocessing, as_declared, in_units
from unet3d.data.sample import Sample
from unet3d.pipeline.inputs.steps import Frame, batch_of_one
from unet3d.pipeline.inputs.placing import InputPlacer
from unet3d.pipeline.inputs.reading import Input
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.structs import SOURCE, Geometry, Volume

_TOLERANCE = 0.1  # An axis this near to a stage's spacing keeps its voxels as they are.
_USUAL = 1.25  # A spacing within this factor of a stage's needs no warning.


def _in_mm(spacing: Sequence[float]) -> str:
    return " x ".join(f"{side:.3g}" for side in spacing) + " mm"


class CoarseFrame(Frame):
    """The source goes on the coarse grid of the stage whose spacing is nearest to its own.

    `entries` holds, for each stage, the factors from its coarse grid to the final one.
    """

    def __init__(
        self,
        given: Input,
        entries: Sequence[Sequence[int]],
        settings: Preprocessing,
        geometry: Geometry,
    ) -> None:
        super().__init__(settings, geometry)
        subject = given.subject
        stored = given.volume if given.is_in_units else as_declared(given.volume, settings)
        self.source = source = in_units(SOURCE, subject, stored, settings)
        own = spacing_of(source.affine)

        def misfit(factors: Sequence[int]) -> np.ndarray:
            return np.abs(np.log(np.divide(own, np.multiply(geometry.spacing, factors))))

        factors = min([*entries, (1, 1, 1)], key=lambda each: misfit(each).sum())
        if max(factors) == 1:
            taken = ", ".join(_in_mm(np.multiply(geometry.spacing, f).tolist()) for f in entries)
            raise InputError(
                f"{subject} has voxels of {_in_mm(own)}, which is about as fine as the model's "
                f"samples or finer. Give a coarser scan. Its stages take {taken}."
            )
        depth, height, width = np.multiply(geometry.spacing, factors).tolist()
        if misfit(factors).max() > np.log(_USUAL):
            self.notices.append(
                f"{subject} is resampled from {_in_mm(own)} to {_in_mm((depth, height, width))}, "
                "the nearest spacing that a stage of the model takes."
            )
        spacing, whole = spacing_for(source, (depth, height, width), _TOLERANCE), Box.whole(source)
        slices, rows, columns = np.maximum(np.rint(whole.extent(source) / spacing), 1).astype(int)
        shape = (int(slices * factors[0]), int(rows * factors[1]), int(columns * factors[2]))
        require_holdable(f"{subject}, at the model's spacing,", shape)
        coarse = target_affine(source, whole, (slices, rows, columns), spacing)
        placed = resample(source, coarse, (slices, rows, columns), settings.scale)
        self.tensors[SOURCE] = batch_of_one(placed)
        self.settings, self.affine = replace(settings, shape=shape), subdivided(coarse, factors)

    def on_output_grid(self, labels: Volume) -> np.ndarray:
        return resample_labels(labels, self.affine, self.settings.shape).voxels

    def restore(self, sample: Sample) -> Sample:
        return replace(sample, affine=self.affine)


@dataclass(frozen=True)
class CascadePlacer(InputPlacer):
    """For a cascade, a source is a coarse scan to enlarge."""

    entries: Sequence[Sequence[int]]

    def _frame(
        self,
        images: Mapping[str, Input],
        label_maps: Mapping[str, Volume],
        extension: Mapping[str, float],
        settings: Preprocessing,
    ) -> Frame:
        if SOURCE not in images:
            return super()._frame(images, label_maps, extension, settings)
        frame = CoarseFrame(images[SOURCE], self.entries, settings, self.geometry)
        for name, mask in label_maps.items():
            masks.check_overlap(images[name].subject, mask, frame.source)
        return frame
