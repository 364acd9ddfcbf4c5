"""A whole kind of model in one folder: its samples are flat, at the cohort's mean level."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from unet3d import Conditioner, VolumePipeline
from unet3d.config.build import Blueprint
from unet3d.evaluation.report.report import Section
from unet3d.kinds.single import Single
from unet3d.kinds.single.proposal import SingleProposer

CONDITION = f"{__name__}.AtTheMeanLevel"


class AtTheMeanLevel(Conditioner):
    def finish(self, voxels, inputs):
        return torch.full_like(voxels, self.fitted)


class ToyPipeline(VolumePipeline):
    def card_lines(self):
        return ["It is a toy."]


@dataclass(frozen=True)
class ToyBlueprint(Blueprint):
    level: float | None = None
    pipeline_class = ToyPipeline

    def fit(self, folder, device, group, heartbeat):
        return replace(self, level=float(np.mean([case.load() for case in self.cases.training])))

    @cached_property
    def conditioner(self):
        conditioner = super().conditioner
        conditioner.fitted = self.level
        return conditioner


class Toy(Single):
    title = "a toy"
    flags = {"audit": {"--toy": {"action": "store_const", "const": True}}}

    def claims(self, config):
        return CONDITION.rpartition(".")[2] in str(config.condition.class_name)

    def problems(self, config):
        if self.claims(config) and config.data.patch:
            yield "A toy takes whole volumes. Use data.patch=null."

    def propose(self, request):
        overrides = [*request.overrides, f"condition._target_={CONDITION}"]
        wanted = "toy" in request.flags
        return SingleProposer(replace(request, overrides=overrides)) if wanted else None

    def blueprint(self, config):
        return ToyBlueprint

    def pipeline(self):
        return ToyPipeline

    def report(self, run, options, pipeline=None):
        report = super().report(run, options, pipeline)
        own = Section("Toy", findings=["The toy has a section."])
        return replace(report, sections=[*report.sections, own])


KIND = Toy()
