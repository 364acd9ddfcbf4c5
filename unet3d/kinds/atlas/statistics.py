"""From registered scans to the atlas: modes of shape and appearance, and the labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from unet3d.data.preparation.cache import CachedCase
from unet3d.kinds.atlas.atlas import BODY, Atlas
from unet3d.kinds.atlas.cases import CaseReader
from unet3d.kinds.atlas.warps import Domain, Warps, joined, look_up, smoothed, splat
from unet3d.runtime.console import OnProgress

# With as many modes as scans, they would span the patients themselves.
_SCANS_A_SHAPE, _SCANS_AN_APPEARANCE = 2, 5
_MOST_SHAPES, _MOST_APPEARANCES = 64, 16
_LEAST_DEVIATION = 0.02
_LEVELS = torch.linspace(0.2, 0.6, 17)  # Those that are tried for each structure's surface.

# The volumes of so few masks say little. A generous surface then overlaps new patients' best.
_FEWEST_FOR_VOLUMES, _GENEROUS = 6, 4  # The second is an index into those levels.


def principal_modes(rows: Tensor, count: int) -> Tensor:
    """Return the orthonormal modes that hold most of the rows' energy."""
    flat = rows.flatten(1)
    _, vectors = torch.linalg.eigh((flat @ flat.T).double().cpu())
    mixes = vectors.flip(1)[:, :count].T.to(flat)
    return torch.nn.functional.normalize(mixes @ flat, dim=1).view(count, *rows.shape[1:])


def pulled_back(values: Tensor, weights: Tensor, points: Tensor, shape: Sequence[int]) -> Tensor:
    """Move a scan's values to the template's grid. They fade to 0 where the scan has none."""
    weights = weights.expand_as(values)
    both = splat(torch.cat([values * weights, weights], dim=1), points, shape)
    sums, counts = smoothed(both).chunk(2, dim=1)
    return sums / (counts + 0.2)


def normal_scores(values: Tensor, cohort: Tensor) -> Tensor:
    """Return each value's rank in its column of `cohort`, as a standard normal number."""
    below = (cohort < values[:, None]).sum(1) + (cohort == values[:, None]).sum(1) / 2
    return torch.special.ndtri((below + 0.5) / (len(cohort) + 1))


@dataclass(frozen=True)
class Population:
    """The cases that the template was built from, with their warps onto it."""

    cases: Sequence[CachedCase]
    warps: Warps
    template: Tensor  # (1, 1, depth, height, width)
    domain: Domain
    is_symmetric: bool
    reader: CaseReader
    beat: OnProgress

    def _points(self, at: int) -> Tensor:
        self.beat()
        return self.domain.points(self.warps.part(slice(at, at + 1)))

    def missed(self, case: CachedCase, points: Tensor) -> Tensor:
        """Return what warping the template misses of a scan, on the template's grid."""
        missed = self.reader.scan(case) - look_up(self.template, points)
        return pulled_back(
            missed, self.reader.scanned_slices(case), points, self.template.shape[2:]
        )

    @cached_property
    def styles(self) -> Tensor:
        return self.template.new_tensor([self.reader.style(case) for case in self.cases])

    def _masks(self, case: CachedCase) -> Tensor:
        """Return the body's mask, and then each label's."""
        labels = self.reader.labels(case)
        indices = torch.arange(1, len(self.reader.vocabulary.labels) or 1, device=labels.device)
        body = torch.from_numpy(self.reader.body(case)).to(labels.device)
        return torch.cat([body[None], labels == indices.view(-1, 1, 1, 1)])[None].float()

    def _counted(self, case: CachedCase) -> Tensor:
        """Return 1 for each of `_masks` that the case has."""
        further = [self.reader.is_labelled(case)] * max(len(self.reader.vocabulary.labels) - 1, 0)
        return self.template.new_tensor([1, *further])

    def structures(self) -> tuple[Tensor, Tensor]:
        """Return the template's structures, and each case's volumes of them in ml.

        A mean of masks is blurred, so each surface lies where it keeps the cohort's mean volume.
        """
        shape = self.template.shape[2:]
        sums = counts = self.template.new_zeros(())
        for at, case in enumerate(self.cases):
            points, scanned = self._points(at), self.reader.scanned_slices(case)
            weights = scanned.expand(1, 1, *self.domain.shape)
            both = splat(torch.cat([weights, self._masks(case) * weights], 1), points, shape)[0]
            counted = self._counted(case).view(-1, 1, 1, 1)
            sums, counts = sums + both[1:] * counted, counts + both[:1] * counted
        if self.is_symmetric:  # With only a few masks, their mirror images help much.
            order = self.reader.mirrored_order()
            sums, counts = (each + each[order].flip(-1) for each in (sums, counts))
        shares = _spread_out(sums, counts)

        true, warped = [], []
        for at, case in enumerate(self.cases):
            scanned = self.reader.scanned_slices(case)
            own = (look_up(shares[None], self._points(at)) * scanned)[0].flatten(1)
            warped.append(torch.stack([(own > level).sum(1) for level in _LEVELS.tolist()], 1))
            true.append((self._masks(case) * scanned)[0].flatten(1).sum(1))
        counted = torch.stack([self._counted(case) for case in self.cases])
        real, sizes = torch.stack(true), torch.stack(warped).float()
        best = ((sizes - real[..., None]) * counted[..., None]).sum(0).abs().argmin(dim=1)
        best[counted.sum(0) < _FEWEST_FOR_VOLUMES] = _GENEROUS
        carried = sizes.gather(2, best.expand(len(sizes), -1)[..., None])[..., 0]
        voxels = torch.where(counted > 0, real, carried)
        levels = _LEVELS.to(shares.device)[best].view(-1, 1, 1, 1)
        return shares - levels, voxels * math.prod(self.domain.spacing) / 1000

    def deviation(self, atlas: Atlas, appearances: Tensor) -> Tensor:
        sums, counts = torch.zeros(2, *atlas.template.shape, device=atlas.template.device)
        for at, case in enumerate(self.cases):
            points, scanned = self._points(at), self.reader.scanned_slices(case)
            squares = (self.reader.scan(case) - atlas.guide(points, appearances[at])[:, :1]) ** 2
            both = torch.cat([squares * scanned, scanned.expand_as(squares)], 1)
            own_sums, own_counts = splat(both, points, atlas.template.shape[1:])[0]
            sums, counts = sums + own_sums, counts + own_counts
        if self.is_symmetric:
            sums, counts = sums + sums.flip(-1), counts + counts.flip(-1)
        return (_spread_out(smoothed(sums), smoothed(counts)) + _LEAST_DEVIATION**2).sqrt()

    def atlas(self, numbers: Sequence[str]) -> Atlas:
        """A symmetric anatomy's mirror images count as further patients."""
        count, copies, warps = len(self.cases), 1 + self.is_symmetric, self.warps
        missed = torch.cat(
            [self.missed(case, self._points(at)) for at, case in enumerate(self.cases)]
        )
        if self.is_symmetric:
            warps, missed = joined([warps, warps.mirrored()]), torch.cat([missed, missed.flip(-1)])
        shapes = principal_modes(warps.velocity, min(len(missed) // _SCANS_A_SHAPE, _MOST_SHAPES))
        looks = principal_modes(missed, min(count // _SCANS_AN_APPEARANCE, _MOST_APPEARANCES))
        shape_scores, look_scores = scores_of(warps.velocity, shapes), scores_of(missed, looks)
        detail = warps.velocity - torch.tensordot(shape_scores, shapes, 1)
        size = smoothed(detail.square().mean(0)).sqrt().clamp(min=1e-6)
        spectra = torch.fft.rfftn(detail / size, dim=(2, 3, 4), norm="ortho")

        given = missed.new_tensor(
            [[case.metadata[name] for name in numbers] for case in self.cases]
        )
        unmirrored = torch.cat([normal_scores(self.styles, self.styles), given.view(count, -1)], 1)
        rows = [warps.affine.flatten(1), shape_scores, look_scores, unmirrored.repeat(copies, 1)]
        values = torch.cat(rows, dim=1)
        structures, volumes = self.structures()
        names = [BODY, *list(self.reader.vocabulary.labels)[1:], *numbers]
        spans = torch.stack(torch.cat([volumes, given.view(count, -1)], 1).aminmax(dim=0), dim=1)
        atlas = Atlas(
            domain=self.domain,
            is_symmetric=self.is_symmetric,
            numbers=list(numbers),
            ranges=dict(zip(names, spans.tolist(), strict=True)),
            template=self.template[0],
            deviation=torch.zeros_like(self.template[0]),
            structures=structures,
            appearances=looks,
            shapes=shapes,
            detail_size=size,
            detail_spectrum=spectra.abs().square().mean(0).sqrt(),
            mean=values.mean(0),
            root=_root_of_covariance(values),
            least_volumes=volumes.cpu().quantile(0.25, dim=0).to(volumes.device) / 2,
        )
        return replace(atlas, deviation=self.deviation(atlas, look_scores))


def scores_of(rows: Tensor, modes: Tensor) -> Tensor:
    return rows.flatten(1) @ modes.flatten(1).T


def _root_of_covariance(rows: Tensor) -> Tensor:
    """The symmetric root of the correlations, since the columns have very different units."""
    sizes = rows.std(dim=0).clamp(min=1e-9)
    values, vectors = torch.linalg.eigh((rows / sizes).T.double().cpu().cov())
    return sizes[:, None] * ((vectors * values.clamp(min=0).sqrt()) @ vectors.T).to(rows)


def _spread_out(sums: Tensor, counts: Tensor) -> Tensor:
    """Return the mean. Where no scan reaches, it is that of the nearest places that some do."""
    mean = sums / counts.clamp(min=1e-3)
    for _ in range(4):
        is_known = counts > 0.2
        sums, counts = smoothed(mean * is_known, 2), smoothed(is_known.float(), 2)
        mean = torch.where(is_known, mean, sums / counts.clamp(min=1e-6))
        counts = (counts > 1e-3).float()
    return mean
