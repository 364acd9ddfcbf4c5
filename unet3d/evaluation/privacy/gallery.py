"""The known patients' scans, and the search for the one that is nearest to a volume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from unet3d.evaluation.privacy import alignment
from unet3d.evaluation.scans import Scan, evenly, reduced_shape
from unet3d.reports.montage import display_window
from unet3d.runtime.console import OnProgress
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import Geometry, Shape

_CANDIDATES, _FURTHER_CANDIDATES = 6, 2
_PROBES, _PROBE_WARP = 9, 2.0
_UNRELATED = 0.7  # Distances beyond this are chance, so being nearer than they are says nothing.


@dataclass(frozen=True)
class _Scale:
    """One of the two sizes at which volumes are compared. Widths are in voxels."""

    most_voxels: int
    band: tuple[float, float]  # Edges are the difference of two Gaussian blurs.
    floor: float  # Edges under this share of the mean energy are not raised to full strength.
    windows: tuple[float, ...]  # Of each Lucas-Kanade step.


_COARSE = _Scale(12_000, (0.6, 2.0), 0.3, (5, 4, 3, 2.5, 2.5))
_FINE = _Scale(90_000, (0.6, 1.5), 1.0, (4, 3, 3, 3))


def _edges(volume: Tensor, shape: Shape, scale: _Scale) -> Tensor:
    """Faint edges are strengthened, since they tell patients apart and the skin does not."""
    small = F.adaptive_avg_pool3d(volume[None], shape)[0].numpy()
    sharp, blurred = (ndimage.gaussian_filter(small, s, mode="nearest") for s in scale.band)
    edges = sharp - blurred
    energy = ndimage.gaussian_filter(edges**2, 2.0, mode="nearest")
    return torch.from_numpy(edges / np.sqrt(energy + scale.floor * energy.mean() + 1e-6))


@dataclass(frozen=True)
class Neighbour:
    """`ratio` is its distance over the mean distance of the next patients: near 0 for a copy.

    A blurred volume correlates well with every scan, so the distance alone would flag it.
    """

    scan: Scan
    distance: float
    ratio: float


class Gallery:
    """Volumes are compared on the grid of `geometry`, or a coarser one, whatever their own.

    `further` scans are searched too, but never count among the next patients: what a model has
    derived from a patient would otherwise hide a copy of that patient.
    """

    def __init__(
        self, real: Sequence[Scan], further: Sequence[Scan], geometry: Geometry, beat: OnProgress
    ) -> None:
        self._scans, self._real_count, self._geometry = [*real, *further], len(real), geometry
        self._shapes = {
            s: reduced_shape(geometry, s.most_voxels, alignment.BLOCK) for s in (_COARSE, _FINE)
        }
        self._matching = alignment.BlockMatching(self._shapes[_COARSE])
        self._sketches = []
        for scan in self._scans:
            beat()
            self._sketches.append(self._sketch(scan))
        # Entry 2i is scan i, and the next entry is its mirror image.
        entries = range(2 * len(self._scans))
        blocks = [self._matching.blocks(self._entry(at, _COARSE)) for at in entries]
        self._blocks = torch.stack(blocks, dim=1)
        self._usual_likeness = self._likeness_to_strangers(beat)

    def _sketch(self, scan: Scan) -> dict[_Scale, Tensor]:
        values = scan.on_grid(self._geometry).load()
        volume = torch.from_numpy(values).clamp(*display_window(self._geometry))
        return {scale: _edges(volume, shape, scale) for scale, shape in self._shapes.items()}

    def _entry(self, entry: int, scale: _Scale) -> Tensor:
        edges = self._sketches[entry // 2][scale]
        return edges.flip(-1) if entry % 2 else edges

    def _likeness_to_strangers(self, beat: OnProgress) -> Tensor:
        """A smooth, typical scan is like every volume, and would crowd a copy's source out."""
        if len(self._scans) <= _CANDIDATES:
            return torch.zeros(2 * len(self._scans))
        generator, rows = torch_generator("probes"), []
        for at in evenly(self._real_count, _PROBES):
            beat()
            knots = torch.randn(1, 3, 4, 4, 4, generator=generator)
            field = F.interpolate(knots, self._shapes[_COARSE], mode="trilinear")
            probe, _ = alignment.warp(
                self._sketches[at][_COARSE], _PROBE_WARP * field / field.std()
            )
            likeness = self._matching.likeness(
                self._blocks, self._matching.shifted_blocks(probe[0])
            )
            rows.append(likeness - likeness.mean())
        usual = torch.stack(rows).median(dim=0).values
        return usual.view(-1, 2).mean(dim=1).repeat_interleave(2)

    def _shortlist(self, likeness: Tensor, without: str | None) -> tuple[list[int], list[int]]:
        """Return the best real entries and the best further ones, with one for each patient."""
        real: dict[str, int] = {}
        further: dict[str, int] = {}
        for entry in (likeness - self._usual_likeness).argsort(descending=True).tolist():
            if (patient := self._scans[entry // 2].patient) != without:
                (real if entry // 2 < self._real_count else further).setdefault(patient, entry)
        return [*real.values()][:_CANDIDATES], [*further.values()][:_FURTHER_CANDIDATES]

    def nearest(self, scan: Scan, only_real: bool = False) -> Neighbour | None:
        """Search all patients but the one of `scan.group`. Return None if there is no other."""
        sketch = self._sketch(scan)
        shifted = self._matching.shifted_blocks(sketch[_COARSE])
        real, further = self._shortlist(self._matching.likeness(self._blocks, shifted), scan.group)
        entries = real if only_real else real + further
        if not entries:
            return None
        fields = self._matching.fields(self._blocks[:, entries], shifted)
        for scale, shape in self._shapes.items():
            candidates = torch.stack([self._entry(entry, scale) for entry in entries])
            fields = alignment.resized(fields, shape)
            fields = alignment.refined(sketch[scale], candidates, fields, scale.windows)
        distances = alignment.distances(sketch[_FINE], candidates, fields).numpy()
        best, next_patients = int(distances.argmin()), np.sort(distances[: len(real)])[1:]
        usual = min(next_patients.mean(), _UNRELATED) if len(next_patients) else 1
        ratio = distances[best] / usual
        return Neighbour(self._scans[entries[best] // 2], float(distances[best]), float(ratio))
