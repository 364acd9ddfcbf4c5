"""Fit an atlas to a cohort, in rounds that a run keeps, and give each case its guide."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from unet3d.data.preparation.cache import CachedCase
from unet3d.evaluation.scans import evenly
from unet3d.kinds.atlas.atlas import Atlas
from unet3d.kinds.atlas.cases import CaseReader
from unet3d.kinds.atlas.registration import ROUNDS, at_rest, descend, registered
from unet3d.kinds.atlas.statistics import Population, normal_scores, scores_of
from unet3d.kinds.atlas.warps import Domain, Warps, joined, smoothed
from unet3d.runtime.atomic import atomic_file
from unet3d.runtime.console import OnProgress, progress_bar
from unet3d.runtime.errors import InputError
from unet3d.runtime.integrity import require_whole_weights, seal_weights

FORMAT_VERSION = 1
_MOST_SCANS = 200  # A template gains little from more. The others are registered to it.
_MOST_ASYMMETRY = 0.22  # Ten necks reach 0.17 by chance, and a planted one-sided organ gives 0.35.
ATLAS, _ROUNDS, _FITS = "atlas.safetensors", "rounds.safetensors", "cases.safetensors"


def is_symmetric(template: Tensor) -> bool:
    """Whether no part of the template differs much from its mirror image."""
    differences = smoothed(template[0, 0] - template[0, 0].flip(-1), 2).abs()
    return bool(differences.cpu().flatten().quantile(0.99) < _MOST_ASYMMETRY)


def _store(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic_file(path) as partial:
        contiguous = {name: each.cpu().contiguous() for name, each in tensors.items()}
        save_file(contiguous | {"format_version": torch.tensor(FORMAT_VERSION)}, partial)
        seal_weights(partial)


def _stored(path: Path, device: torch.device) -> dict[str, Tensor]:
    """A file that is missing or damaged is made again."""
    with suppress(OSError, SafetensorError, InputError):
        require_whole_weights(path)
        tensors = {name: each.clone().to(device) for name, each in load_file(path).items()}
        return tensors if tensors.pop("format_version") == FORMAT_VERSION else {}
    return {}


@dataclass(frozen=True)
class CaseFit:
    """All that makes one case's guide. It is patient data."""

    warps: Warps
    appearance: Tensor
    style: Tensor


@dataclass(frozen=True)
class Fitting:
    folder: Path  # It holds the work so far.
    training: Sequence[CachedCase]
    held_out: Sequence[CachedCase]
    domain: Domain
    reader: CaseReader
    may_mirror: bool
    beat: OnProgress

    def _population(self) -> Population:
        """Build the template. The first rounds show whether the anatomy is symmetric."""
        cases = [self.training[at] for at in evenly(len(self.training), _MOST_SCANS)]
        targets, device = self.reader.targets(cases), self.reader.device
        warps, template, done, mirrors = at_rest(len(cases), self.domain, device), None, 0, False
        if stored := _stored(self.folder / _ROUNDS, device):
            warps, template = Warps(stored["affine"], stored["velocity"]), stored["template"]
            done, mirrors = int(stored["done"]), bool(stored["is_symmetric"])
        with progress_bar("Building the template", len(ROUNDS) - done, "round") as bar:
            for number, plan in enumerate(ROUNDS[done:], start=done + 1):
                given = (plan, targets, warps, self.domain, template, self.beat)
                warps, template = descend(*given, builds=True, is_symmetric=mirrors)
                if number == 2:
                    mirrors = self.may_mirror and is_symmetric(template)
                facts = {"done": torch.tensor(number), "is_symmetric": torch.tensor(mirrors)}
                _store(self.folder / _ROUNDS, warps._asdict() | {"template": template} | facts)
                bar.update()
        assert template is not None
        return Population(
            cases, warps, template[:, :1], self.domain, mirrors, self.reader, self.beat
        )

    def _fits(self, population: Population, atlas: Atlas) -> dict[str, Tensor]:
        """Held-out scans are registered without their labels, as a new patient would be."""
        known = {case.name: at for at, case in enumerate(population.cases)}
        cases, warps, looks, styles = [*self.training, *self.held_out], [], [], []
        with progress_bar("Fitting the scans", len(cases), "scan") as bar:
            for case in cases:
                if case.name in known:
                    own = population.warps.part(slice(known[case.name], known[case.name] + 1))
                else:
                    targets = self.reader.targets([case], with_labels=False)
                    own = registered(targets, self.domain, atlas.template[None], self.beat)
                warps.append(own)
                looks.append(
                    scores_of(population.missed(case, self.domain.points(own)), atlas.appearances)
                )
                styles.append(self.reader.style(case))
                self.beat()
                bar.update()
        style = normal_scores(atlas.mean.new_tensor(styles), population.styles)
        return joined(warps)._asdict() | {"appearance": torch.cat(looks), "style": style}

    def _is_done(self) -> bool:
        with suppress(OSError, SafetensorError, InputError):
            Atlas.load(self.folder / ATLAS)
            return bool(_stored(self.folder / _FITS, torch.device("cpu")))
        return False

    def run(self, numbers: Sequence[str]) -> None:
        """Do whatever `folder` does not hold yet."""
        if self._is_done():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        population = self._population()
        atlas = population.atlas(numbers)
        with atomic_file(self.folder / ATLAS) as partial:
            atlas.save(partial)
            seal_weights(partial)
        by_case = {}
        for key, rows in self._fits(population, atlas).items():
            for case, row in zip((*self.training, *self.held_out), rows, strict=True):
                by_case[f"{key}/{case.name}"] = row.clone()
        _store(self.folder / _FITS, by_case)

    def result(self) -> tuple[Atlas, dict[str, CaseFit]]:
        stored, fits = _stored(self.folder / _FITS, self.reader.device), {}
        for case in (*self.training, *self.held_out):
            keys = ("affine", "velocity", "appearance", "style")
            affine, velocity, appearance, style = (stored[f"{key}/{case.name}"] for key in keys)
            fits[case.name] = CaseFit(Warps(affine[None], velocity[None]), appearance, style)
        return Atlas.load(self.folder / ATLAS).to(self.reader.device), fits
