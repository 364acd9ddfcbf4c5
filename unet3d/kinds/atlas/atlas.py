"""The atlas: a template, and a Gaussian model of how patients differ from it.

It holds means, a limited number of modes and their covariance, and no patient's own warp or scores.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from unet3d.kinds.atlas.warps import Domain, Warps, blur_gains, filtered, look_up
from unet3d.runtime.formats import check_version
from unet3d.runtime.integrity import require_whole_weights

FORMAT_VERSION = 1
BODY = "body"
AFFINE, STYLES = 12, 3  # How many numbers each takes.
GUIDE_CHANNELS = ("guide", "deviation", "template x", "template y", "template z")
_SHARPNESS = 5.0  # Of the soft edges of a structure's mask.
_BEND_WIDTH, _BEND_SIZE = 0.2, 0.8  # As shares of the field of view, and of the usual deformation.


class Patient(NamedTuple):
    """A new patient."""

    scores: Tensor  # Standard normal numbers, which `Atlas.root` mixes.
    bend: Tensor  # A broad velocity field in mm, for the shapes that so few modes cannot make.
    detail: Tensor  # On the lattice of knots: a local change of shape, which only steering makes.


@dataclass(frozen=True)
class Atlas:
    domain: Domain
    is_symmetric: bool
    numbers: list[str]  # The manifest's columns that it knows.
    # Of each structure's volume in ml, and then of each number. The body is the first structure.
    ranges: dict[str, list[float]]
    # These four lie on the template's grid, as (channel, depth, height, width).
    template: Tensor
    deviation: Tensor  # How far scans are from their guides.
    structures: Tensor  # Each is above 0 within its structure.
    appearances: Tensor  # The modes of what warping alone misses.
    # These three lie on the lattice of knots.
    shapes: Tensor  # The modes of the velocity fields.
    detail_size: Tensor  # Of what those modes leave out, at each knot.
    detail_spectrum: Tensor
    # Of the affine map, the scores of both kinds of mode, the style and the numbers, in that order.
    mean: Tensor
    root: Tensor  # The square root of their covariance.
    least_volumes: Tensor  # In ml. With less, a structure has left the field of view.

    @property
    def structure_names(self) -> list[str]:
        return list(self.ranges)[: len(self.structures)]

    def draw(self, generator: torch.Generator) -> Patient:
        scores = torch.randn(self.mean.shape, generator=generator, device=generator.device)
        return Patient(scores.cpu(), self._bend(generator), torch.zeros_like(self.detail_size))

    def _bend(self, generator: torch.Generator) -> Tensor:
        """Draw a smooth Gaussian field, which widens a shape model."""
        depth, height, width = knots = self.shapes.shape[2:]
        doubled = [2 * count for count in knots]  # So that opposite sides do not meet.
        sides = np.multiply(self.domain.shape, self.domain.spacing)
        gains = blur_gains(doubled, _BEND_WIDTH * np.cbrt(sides.prod()) * np.divide(knots, sides))
        white = torch.randn(1, 3, *doubled, generator=generator, device=generator.device).cpu()
        field = filtered(white, gains)[..., :depth, :height, :width]
        if self.is_symmetric:
            field = field + Warps(torch.zeros(1, 3, 4), field).mirrored().velocity
        usual = self.root[AFFINE : AFFINE + len(self.shapes)].norm()  # Of the cohort's own fields.
        return _BEND_SIZE * usual * field[0] / field.norm()

    def values(self, patient: Patient) -> list[Tensor]:
        """Return the affine map, the scores of shape and appearance, the style and the numbers."""
        sizes = [AFFINE, len(self.shapes), len(self.appearances), STYLES, len(self.numbers)]
        return list((self.mean + self.root @ patient.scores).split(sizes))

    def points(self, patient: Patient) -> Tensor:
        """Return where each of the patient's voxels lies in the template."""
        affine, scores, *_ = self.values(patient)
        spectrum = torch.fft.rfftn(patient.detail, dim=(1, 2, 3)) * self.detail_spectrum
        detail = torch.fft.irfftn(spectrum, patient.detail.shape[1:], dim=(1, 2, 3))
        velocity = (
            torch.tensordot(scores, self.shapes, 1) + patient.bend + self.detail_size * detail
        )
        return self.domain.points(Warps(affine.view(1, 3, 4), velocity[None]))

    def guide(self, points: Tensor, appearance: Tensor) -> Tensor:
        """Return `GUIDE_CHANNELS` for one patient, each within -1 to 1."""
        template = self.template + torch.tensordot(appearance, self.appearances, 1)
        images = look_up(torch.cat([template, self.deviation])[None], points)
        places = points.movedim(-1, 1)
        if self.is_symmetric:  # So a flipped example is as good as any other.
            places = torch.cat([places[:, :1].abs(), places[:, 1:]], dim=1)
        return torch.cat([images, places], dim=1).clamp(-1, 1)

    def labels(self, points: Tensor) -> Tensor:
        """Return indices into the labels, as (1, 1, depth, height, width)."""
        depths = look_up(self.structures[None], points)
        depths[:, 0] = 0  # The background, in the body's place.
        return depths.argmax(dim=1, keepdim=True).to(torch.uint8)

    def shares(self, points: Tensor) -> Tensor:
        """Return each structure's mask with soft edges, through which gradients can flow."""
        return (_SHARPNESS * look_up(self.structures[None], points)[0] + 0.5).clamp(0, 1)

    def volumes(self, points: Tensor) -> Tensor:
        """Return each structure's volume in ml."""
        return self.shares(points).flatten(1).sum(1) * math.prod(self.domain.spacing) / 1000

    def to(self, device: torch.device) -> "Atlas":
        return replace(self, **{name: each.to(device) for name, each in self._tensors().items()})

    def _tensors(self) -> dict:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def save(self, path: Path) -> None:
        plain = {name: vars(self)[name] for name in ("is_symmetric", "numbers", "ranges")}
        record = {"format_version": FORMAT_VERSION, "domain": vars(self.domain), **plain}
        tensors = {name: each.cpu().contiguous() for name, each in self._tensors().items()}
        save_file(tensors, path, {"atlas": json.dumps(record)})

    @classmethod
    def load(cls, path: Path) -> "Atlas":
        require_whole_weights(path)
        with safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["atlas"])
            check_version(path, record.pop("format_version"), FORMAT_VERSION)
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        domain = Domain(*(tuple(record["domain"][key]) for key in ("shape", "spacing")))
        return cls(**record | {"domain": domain}, **tensors)
