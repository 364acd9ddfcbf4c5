"""Cached cases as what registration and the statistics take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.data.geometry.framing import body_mask
from unet3d.data.intensity import IntensityScale
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.sides import Mirror, Twins
from unet3d.data.vocabulary import label_indices
from unet3d.kinds.atlas.registration import Targets
from unet3d.runtime.seeding import torch_generator
from unet3d.structs import MASK, Vocabulary

_MOST_CODES = 4  # Labels share so many channels, so that their number does not slow the fit.
_CUT = 0.5  # Padding begins where a slice has this share of the body's usual area.
_SMOOTH_SHARE, _BRIGHT_SHARE = 0.3, 0.999


@dataclass(frozen=True)
class CaseReader:
    scale: IntensityScale
    vocabulary: Vocabulary
    device: torch.device
    twins: Twins = ()  # The names of labels that are each other's mirror image.

    def mirrored_order(self) -> list[int]:
        """Return, for each index into the labels, that of its mirror image."""
        names = list(self.vocabulary.labels) or [""]
        swaps = Mirror.of(self.twins, {name: at for at, name in enumerate(names)}).labels
        return [swaps.get(at, at) for at in range(len(names))]

    def scan(self, case: CachedCase) -> Tensor:
        return torch.from_numpy(case.load())[None].to(self.device)

    def body(self, case: CachedCase) -> np.ndarray:
        return body_mask(self.scale.denormalise(case.load())[0], self.scale.modality)

    def is_labelled(self, case: CachedCase) -> bool:
        return bool(self.vocabulary.labels) and MASK in case.images

    def labels(self, case: CachedCase) -> Tensor:
        """Return indices into the labels, as (depth, height, width). Without a mask, they are 0."""
        if (mask := case.load_mask() if self.is_labelled(case) else None) is None:
            return torch.zeros(*case.shape(), dtype=torch.long, device=self.device)
        return torch.from_numpy(label_indices(mask[0], self.vocabulary)).long().to(self.device)

    def scanned_slices(self, case: CachedCase) -> Tensor:
        """Return 0 for the slices that pad a scan which ends within the body, and else 1."""
        areas, weights = self.body(case).sum(axis=(1, 2)), torch.ones(case.shape()[0])
        filled = np.flatnonzero(np.ptp(case.load()[0], axis=(1, 2)) > 0)
        if len(filled):
            usual, (first, last) = _CUT * np.median(areas[filled]), filled[[0, -1]]
            weights[:first] = float(areas[first] < usual)
            weights[last + 1 :] = float(areas[last] < usual)
        return weights.view(1, 1, -1, 1, 1).to(self.device)

    def _codes(self) -> Tensor:
        """Return a vector of length 1 for each label, and of 0 for the background."""
        count = max(len(self.vocabulary.labels) - 1, 0)
        codes = torch.eye(count)
        if count > _MOST_CODES:
            codes = torch.randn(count, _MOST_CODES, generator=torch_generator("label codes"))
        return F.pad(F.normalize(codes, dim=1), (0, 0, 1, 0)).to(self.device)

    def targets(self, cases: Sequence[CachedCase], with_labels: bool = True) -> Targets:
        values, weights = [], []
        codes = self._codes()[:, : None if with_labels else 0]
        for case in cases:
            coded = codes[self.labels(case)].movedim(-1, 0)[None]
            values.append(torch.cat([self.scan(case), coded], dim=1))
            counted = codes.new_tensor([1, *[self.is_labelled(case)] * codes.shape[1]])
            weights.append(self.scanned_slices(case) * counted.view(1, -1, 1, 1, 1))
        return Targets(torch.cat(values), torch.cat(weights))

    def style(self, case: CachedCase) -> list[float]:
        """Return how rough the scan is within and across slices, and how bright its peaks are.

        These hold across a whole scan, which a network that sees patches cannot bring about.
        """
        voxels, body = case.load()[0], self.body(case)
        body = body if body.any() else ~body
        steps = (np.abs(voxels - np.roll(voxels, 1, axis))[body] for axis in (2, 0))
        roughness = [float(np.quantile(each, _SMOOTH_SHARE)) for each in steps]
        return [*roughness, float(voxels[voxels >= np.quantile(voxels, _BRIGHT_SHARE)].mean())]
