"""Bring all cases of a study onto one grid, at their true proportions.

A spacing for each case, or padding around the smaller ones, would tell the sides apart. So every
case is cut to the part that all of them cover, and interpolated if any of them must be.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from unet3d.data.findings import show_shape
from unet3d.data.geometry.framing import Box
from unet3d.runtime.errors import InputError
from unet3d.structs import Spacing

SAME_SPACING = 0.05
_LEAST_SHARE = 0.2  # Of the usual field of view.
_AXES = ("head to foot", "front to back", "side to side")


@dataclass(frozen=True)
class Framed:
    """A case in the samples' shape, at its own spacing."""

    name: str
    voxels: np.ndarray  # (depth, height, width) in HU or RU.
    spacing: Spacing
    covered: Box  # The rest is padding.

    def edges(self, spacing: np.ndarray) -> np.ndarray:
        """Return the low and the high edges of what it covers, in mm from its middle."""
        return ([self.covered.low, self.covered.high] - np.divide(self.voxels.shape, 2)) * spacing


@dataclass(frozen=True)
class CommonGrid:
    shape: np.ndarray
    spacing: np.ndarray
    middle: np.ndarray  # In mm from that of each case.
    is_interpolated: np.ndarray  # For each axis.
    narrowest: Sequence[str]  # The cases that the others are cut to.

    @classmethod
    def of(cls, real: Sequence[Framed], synthetic: Sequence[Framed]) -> "CommonGrid":
        cases = [*real, *synthetic]
        own = np.array([each.spacing for each in cases])
        of_real, of_samples = (np.median(side, axis=0) for side in np.split(own, [len(real)]))
        differs = (np.abs(own / of_samples - 1) > SAME_SPACING + 1e-4).any(axis=0)
        # On the finer side's grid, the coarser side would look blurred.
        spacing = np.where(differs, np.maximum(of_real, of_samples), of_samples)
        edges = np.array([each.edges(np.where(differs, each.spacing, spacing)) for each in cases])
        low, high = edges[:, 0].max(axis=0), edges[:, 1].min(axis=0)
        extents = edges[:, 1] - edges[:, 0]
        usual = np.maximum(*(np.median(side, axis=0) for side in np.split(extents, [len(real)])))
        narrowest = [cases[at].name for at in extents.argmin(axis=0)]
        for axis in np.flatnonzero(high - low < _LEAST_SHARE * usual):
            raise InputError(
                f"{narrowest[axis]} covers {extents[:, axis].min():.3g} mm from {_AXES[axis]}, "
                f"where others cover {usual[axis]:.0f} mm. All cases are cut to one field of "
                "view, and too little would be left. Correct its spacing, or take it out."
            )
        shape = np.maximum((high - low) / spacing + 1e-3, 1).astype(int)
        is_cut = high - low < (1 - SAME_SPACING) * usual
        limiting = sorted({narrowest[axis] for axis in np.flatnonzero(is_cut)})
        return cls(shape, spacing, (low + high) / 2, differs, limiting)

    def place(self, case: Framed) -> np.ndarray:
        own = np.where(self.is_interpolated, case.spacing, self.spacing)
        first = self.middle - (self.shape - 1) / 2 * self.spacing
        start = (first - case.edges(own)[0]) / own - 0.5
        # Off the voxels' centres, so that a side which has this spacing is interpolated too.
        shift = 0.25 * self.is_interpolated
        bounds = map(slice, case.covered.low.astype(int), case.covered.high.astype(int))
        return ndimage.affine_transform(
            case.voxels[*bounds].astype(np.float32),
            self.spacing / own,
            np.rint(start - shift) + shift,
            self.shape,
            order=3 if self.is_interpolated.any() else 0,  # Linear would smooth the noise away.
            mode="mirror",  # Repeated edges would leave the outermost slices smoother.
        )

    def remarks(self) -> list[str]:
        """Say what is done to the cases."""
        remarks = []
        if self.is_interpolated.any():
            remarks.append(
                "The cases differ in spacing, so both sides are interpolated to "
                f"{'x'.join(f'{each:.3g}' for each in self.spacing)} mm."
            )
        if self.narrowest:
            field = show_shape(np.rint(self.shape * self.spacing).astype(int).tolist())
            remarks.append(
                f"Both sides are cut to the {field} mm that every case covers. The narrowest: "
                f"{', '.join(self.narrowest)}."
            )
        return remarks
