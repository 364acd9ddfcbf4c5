"""What a model keeps of its training lesions: their shapes, their values and their surroundings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from unet3d.data.geometry.components import FEWEST_VOXELS, parts_in
from unet3d.data.intensity import IntensityScale
from unet3d.data.modality import TISSUE_SHARE, is_air, is_bone
from unet3d.data.preparation.cache import CachedCase
from unet3d.kinds.lesions import measures
from unet3d.kinds.lesions.measures import Measures
from unet3d.kinds.lesions.shapes import Outline
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version
from unet3d.runtime.seeding import numpy_generator
from unet3d.structs import Modality

FORMAT_VERSION = 2  # Version 1 held the checksum of each lesion's scan.
_MOST_CASES, _MOST_LESIONS_A_CASE = 200, 5
_HU_EDGES = (-950, -500, -30, 90, 200)  # Air, lung, fat, muscle, enhanced tissue and bone.
_RU_EDGES = (60, 200, 400, 600, 800)
_LABEL_SHARE = 0.15  # Lesions lie in a label if it makes up so much of their surroundings.
_ALIKE = 3
_BLENDED_WITH = 2


def tissue_shares(values: np.ndarray, modality: Modality) -> np.ndarray:
    """Return each tissue's share of the values along the last axis, in a new last axis."""
    edges = _HU_EDGES if modality.is_absolute else _RU_EDGES
    tissues = np.digitize(values, edges)
    return np.stack([(tissues == each).mean(axis=-1) for each in range(len(edges) + 1)], axis=-1)


@dataclass(frozen=True)
class RealLesion:
    outline: Outline
    measures: Measures
    # These are shares of its surroundings.
    tissues: list[float]
    air: float
    bone: float
    labels: dict[str, float]


def _lesions_of(
    case: CachedCase, name: str, labels: Mapping[str, int], rim: list[int], scale: IntensityScale
) -> Iterator[RealLesion]:
    if (mask := case.load_mask()) is None:
        return
    found = list(parts_in(mask[0] == labels[name], measures.reach_of(rim)))
    modality = scale.modality
    for at in numpy_generator("lesions").permutation(len(found))[:_MOST_LESIONS_A_CASE]:
        box, lesion = found[at]
        values = scale.denormalise(case.load(box))[0]
        if (measured := measures.measure(values, lesion, case.spacing, rim, modality)) is None:
            continue
        shell = measures.shell_of(lesion, rim)
        around, beside = values[shell], mask[0][box][shell]
        shares = {
            other: float((beside == value).mean())
            for other, value in labels.items()
            if value and other != name
        }
        yield RealLesion(
            outline=Outline.of(lesion, case.spacing),
            measures=measured,
            tissues=tissue_shares(around, modality).round(4).tolist(),
            air=float(is_air(around, modality).mean()),
            bone=float(is_bone(around, modality).mean()),
            labels={other: round(share, 4) for other, share in shares.items() if share},
        )


@dataclass(frozen=True)
class LesionLibrary:
    name: str  # The lesions' label.
    labels: dict[str, int]  # Every label of the training masks.
    rim: list[int]  # In voxels.
    lesions: list[RealLesion]

    @classmethod
    def of(
        cls,
        cases: Sequence[CachedCase],
        name: str,
        labels: Mapping[str, int],
        scale: IntensityScale,
    ) -> "LesionLibrary":
        rim = measures.rim_for(np.median([case.spacing for case in cases], axis=0).tolist())
        ordered = sorted(cases, key=lambda case: case.digest)[:_MOST_CASES]
        lesions = [each for case in ordered for each in _lesions_of(case, name, labels, rim, scale)]
        if not lesions:
            raise InputError(
                f"No training mask has a {name} of {FEWEST_VOXELS} voxels or more, with "
                "tissue around it. Check data.labels, and that data.shape and data.spacing show it."
            )
        return cls(name, dict(labels), rim, lesions)

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "LesionLibrary":
        check_version("The model's library of lesions", record["format_version"], FORMAT_VERSION)
        lesions = []
        for each in record["lesions"]:
            parts: dict[str, Any] = {
                "outline": Outline(**each["outline"]),
                "measures": Measures(**each["measures"]),
            }
            kept = {key: value for key, value in each.items() if key != "case"}
            lesions.append(RealLesion(**kept | parts))
        return cls(record["name"], record["labels"], record["rim"], lesions)

    def blended(self) -> "LesionLibrary":
        """Return one in which each outline is a blend of several, and so is no patient's."""
        outlines, rng = [each.outline for each in self.lesions], numpy_generator("blend")
        lesions = []
        for at, lesion in enumerate(self.lesions):
            others = rng.permutation(np.delete(np.arange(len(outlines)), at))[:_BLENDED_WITH]
            blend = Outline.blend([lesion.outline, *(outlines[other] for other in others)])
            lesions.append(replace(lesion, outline=blend))
        return replace(self, lesions=lesions)

    def column(self, measure: str) -> np.ndarray:
        return np.array([getattr(lesion.measures, measure) for lesion in self.lesions])

    def range_of(self, measure: str) -> tuple[float, float]:
        return float(self.column(measure).min()), float(self.column(measure).max())

    @property
    def lie_in_air(self) -> bool:
        return bool(np.mean([lesion.air for lesion in self.lesions]) >= TISSUE_SHARE)

    @property
    def lie_in_bone(self) -> bool:
        return bool(np.mean([lesion.bone for lesion in self.lesions]) >= TISSUE_SHARE)

    @property
    def host_labels(self) -> list[str]:
        """The labels that lesions lie in, as a liver's tumours lie in the liver."""
        return [
            name
            for name in self.labels
            if np.mean([lesion.labels.get(name, 0) for lesion in self.lesions]) >= _LABEL_SHARE
        ]

    def level_in(self, surroundings: float, rng: np.random.Generator) -> float:
        """Draw a lesion's median value, by the contrast of a real one in similar surroundings."""
        contrasts = self.column("contrast")
        distances = np.abs(self.column("level") - contrasts - surroundings)
        contrast = contrasts[rng.choice(np.argsort(distances, kind="stable")[:_ALIKE])]
        return float(np.clip(surroundings + contrast, *self.range_of("level")))
