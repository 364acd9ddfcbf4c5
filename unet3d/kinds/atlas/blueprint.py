"""The parts of a run that fits an atlas, and trains a network to paint what its guides lack."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from unet3d.config.build import Blueprint
from unet3d.config.data import preprocessing
from unet3d.data.preparation.cache import CachedCase, load_entry, quantised, store_entry
from unet3d.kinds.atlas.atlas import Atlas
from unet3d.kinds.atlas.cases import CaseReader
from unet3d.kinds.atlas.condition import GUIDE, STYLE
from unet3d.kinds.atlas.fitting import ATLAS, CaseFit, Fitting
from unet3d.kinds.atlas.limits import FEWEST_PATIENTS, require_enough
from unet3d.kinds.atlas.pipeline import AtlasPipeline
from unet3d.kinds.atlas.warps import Domain
from unet3d.models.network import Network
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.integrity import crc32
from unet3d.structs import VALID, Kind


def _entry(case: CachedCase, key: str) -> Path:
    return Path(case.path).with_suffix(f".{key}.json")


def _cache_guide(
    case: CachedCase, fit: CaseFit, atlas: Atlas, reader: CaseReader, key: str
) -> None:
    if load_entry(_entry(case, key)) is None:
        guide = atlas.guide(atlas.domain.points(fit.warps), fit.appearance)[0]
        scanned = reader.scanned_slices(case)[0].expand(1, *atlas.domain.shape)
        arrays = {".npy": guide, ".valid.npy": scanned}
        store_entry(
            _entry(case, key), {}, {s: quantised(t.cpu().numpy()) for s, t in arrays.items()}
        )


def _with_guide(case: CachedCase, fit: CaseFit, key: str) -> CachedCase:
    files = {GUIDE: ".npy", VALID: ".valid.npy"}  # The loss leaves out what is only padding.
    images = {name: str(_entry(case, key).with_suffix(suffix)) for name, suffix in files.items()}
    style = dict(zip(STYLE, fit.style.tolist(), strict=True))
    return replace(case, images=case.images | images, metadata=case.metadata | style)


@dataclass(frozen=True)
class AtlasBlueprint(Blueprint):
    atlas: Atlas | None = None

    width_key = "model.widths"
    method = "an atlas, and diffusion on patches of what it lacks"
    pipeline_class = AtlasPipeline
    is_local = True
    patches_prefer = "body"

    def condition_settings(self) -> dict[str, Any]:
        return super().condition_settings() | {"numbers": self.config.atlas.numbers}

    def rehearsal(self) -> Self:
        cohort = self.cases
        one_each = {cohort.patients.get(case.name, case.name): case for case in cohort.training}
        few = replace(cohort, training=list(one_each.values())[:FEWEST_PATIENTS], validation=[])
        return replace(self, cohort=few)

    def fit(self, folder: Path, device: torch.device, group: Group, heartbeat: Heartbeat) -> Self:
        cohort, settings = self.cases, preprocessing(self.config.data)
        patients = {cohort.patients.get(case.name, case.name) for case in cohort.training}
        require_enough(len(patients))
        geometry, beat = cohort.geometry(settings), partial(heartbeat.beat, "data", "the atlas")
        reader = CaseReader(settings.scale, cohort.vocabulary, device, cohort.twins)
        may_mirror = self.config.data.augment.flip_probability > 0 and not cohort.one_sided
        held_out, numbers = cohort.validation, self.config.atlas.numbers
        domain = Domain(geometry.shape, geometry.spacing)
        # A run without a checkpoint may be started again with other scans or settings.
        scale = settings.window, settings.scale.cache_key, settings.crop, settings.pooling
        given = (cohort.digests(), domain, scale, cohort.vocabulary.labels, numbers, may_mirror)
        folder /= hashlib.sha256(repr(given).encode()).hexdigest()[:16]
        fitting = Fitting(folder, cohort.training, held_out, domain, reader, may_mirror, beat)
        group.on_main(lambda: fitting.run(numbers))
        atlas, fits = fitting.result()
        key, placement = f"atlas-{crc32(fitting.folder / ATLAS):08x}", group.placement

        def cache_guides() -> None:
            for case in [*cohort.training, *held_out][placement.local_rank :: placement.local_size]:
                beat()
                _cache_guide(case, fits[case.name], atlas, reader, key)

        group.together(cache_guides)
        training, validation = (
            [_with_guide(case, fits[case.name], key) for case in side]
            for side in (cohort.training, held_out)
        )
        guided = replace(cohort, training=training, validation=validation)
        return replace(self, cohort=guided, atlas=atlas.to(torch.device("cpu")))

    def streamed(self) -> Mapping[str, Kind]:
        return {GUIDE: Kind.IMAGE} | dict.fromkeys(STYLE, Kind.NUMBER)

    def pipeline(self, network: Network) -> VolumePipeline:
        pipeline = super().pipeline(network)
        assert isinstance(pipeline, AtlasPipeline) and self.atlas is not None
        pipeline.atlas = self.atlas
        return pipeline
