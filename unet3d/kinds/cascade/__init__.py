"""A cascade: a base model on a coarse grid, and super-resolution stages above it."""

from __future__ import annotations

from argparse import BooleanOptionalAction
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from unet3d.kinds.single import KIND as SINGLE
from unet3d.kinds.single import Single
from unet3d.model_kind import Part, kind_of

if TYPE_CHECKING:
    from unet3d.config.build import Blueprint
    from unet3d.config.schema import Config
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.pipeline import VolumePipeline


class Cascade(Single):
    title = "a cascade"
    flags = {
        "audit": {
            "--cascade": {
                "action": BooleanOptionalAction,
                "help": "reach the scans' own spacing by super-resolution (default: where it wins)",
            }
        }
    }

    def claims(self, config: Config) -> bool:
        return bool(config.cascade.factors)

    def problems(self, config: Config) -> Iterable[str]:
        from unet3d.kinds.cascade.parts import cascade_problems

        return cascade_problems(config)

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.cascade.proposal import CascadeProposer, wants_cascade

        return CascadeProposer.with_any_labels(request) if wants_cascade(request) else None

    def parts(self, config: Config, folder: Path) -> Sequence[Part]:
        from unet3d.kinds.cascade.parts import stage_configs

        return [
            Part("super-resolution" if part.cascade.coarse else "the base model", part)
            for part in stage_configs(config, folder)
        ]

    def blueprint(self, config: Config) -> type[Blueprint]:
        from unet3d.config.schema import STAGE_NETWORK
        from unet3d.kinds.cascade.blueprint import StageBlueprint

        base = replace(config, cascade=replace(config.cascade, factors=[]))
        if config.model.class_name == STAGE_NETWORK and kind_of(base) is SINGLE:
            return StageBlueprint
        return kind_of(base).blueprint(base)

    def pipeline(self) -> type[VolumePipeline]:
        from unet3d.kinds.cascade.pipeline import CascadePipeline

        return CascadePipeline


KIND = Cascade()
