"""An atlas gives each sample its shape and its labels, and diffusion on patches paints the rest.

Few scans cannot teach a network whole anatomy, but registration can measure it.
"""

from __future__ import annotations

from argparse import BooleanOptionalAction
from collections.abc import Iterator
from typing import TYPE_CHECKING

from unet3d.kinds.single import Single

if TYPE_CHECKING:
    from unet3d.config.build import Blueprint
    from unet3d.config.schema import Config
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.pipeline import VolumePipeline

_NETWORK = "unet3d.StageNetwork"


class AtlasKind(Single):
    title = "an atlas"
    flags = {
        "audit": {
            "--atlas": {
                "action": BooleanOptionalAction,
                "help": "draw shapes from a template of the cohort (default: where it wins)",
            }
        }
    }

    def claims(self, config: Config) -> bool:
        return config.atlas.enabled and not config.cascade.factors

    def problems(self, config: Config) -> Iterator[str]:
        from unet3d.kinds.atlas.limits import atlas_obstacles

        if not config.atlas.enabled:
            if config.atlas.numbers:
                yield "atlas.numbers needs an atlas. Use experiment=atlas-quick, or leave it out."
            return
        yield from atlas_obstacles(config)
        is_local = config.model.class_name == _NETWORK and config.space.name == "voxel"
        if not (is_local and config.data.patch):
            yield (
                f"An atlas is painted by a {_NETWORK} on patches of voxels. Use experiment=atlas "
                "or atlas-quick, or the file that `unet3d audit --atlas` writes."
            )

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.atlas.proposal import atlas_proposer

        return atlas_proposer(request)

    def blueprint(self, config: Config) -> type[Blueprint]:
        from unet3d.kinds.atlas.blueprint import AtlasBlueprint

        return AtlasBlueprint

    def pipeline(self) -> type[VolumePipeline]:
        from unet3d.kinds.atlas.pipeline import AtlasPipeline

        return AtlasPipeline


KIND = AtlasKind()
