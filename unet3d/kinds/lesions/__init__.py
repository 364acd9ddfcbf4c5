"""A model that inserts new lesions into real scans."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from typing import TYPE_CHECKING

from unet3d.kinds.single import Single

if TYPE_CHECKING:
    from unet3d.config.build import Blueprint
    from unet3d.config.schema import Config
    from unet3d.evaluation.report.report import Report
    from unet3d.jobs.evaluate.job import EvaluationOptions
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.jobs.sample.job import SamplingJob
    from unet3d.jobs.trained_run import TrainedRun
    from unet3d.pipeline import VolumePipeline

_NETWORK = "unet3d.StageNetwork"


def _range(text: str) -> tuple[float, float]:
    number = r"\s*([-+]?(?:\d{1,5}\.?\d*|\.\d+))\s*"
    found = re.fullmatch(f"{number}(?::{number})?", text)
    if not found or float(found[1]) > float(found[2] or found[1]):
        raise ArgumentTypeError(f"{text!r} is not a number or LOW:HIGH, as in 10:40")
    return float(found[1]), float(found[2] or found[1])


def _volumes(text: str) -> tuple[float, float]:
    if (volumes := _range(text.removesuffix("ml")))[0] <= 0:
        raise ArgumentTypeError(f"{text!r} is not above 0 ml")
    return volumes


class Lesions(Single):
    title = "a model that inserts lesions, from `unet3d audit --insert`"
    flags = {
        "audit": {"--insert": {"metavar": "LABEL", "help": "propose one for the lesions so named"}},
        "sample": {
            "--insert": {"metavar": "LABEL", "help": "add such a lesion to each of --scans"},
            "--volume": {
                "type": _volumes,
                "metavar": "ML",
                "help": "its volume, or a range such as 10:40 (default: as in training)",
            },
            "--contrast": {
                "type": _range,
                "metavar": "HU",
                "help": "to its surroundings, as in --contrast=-20:5 (default: as in training)",
            },
            "--within": {"metavar": "LABEL", "help": "the label of --masks that is to hold it"},
        },
    }
    refusals = {"compare": "{path} inserts lesions. Evaluate it on its own."}

    def claims(self, config: Config) -> bool:
        return config.condition.name == "lesion" and not config.trains_autoencoder

    def problems(self, config: Config) -> Iterator[str]:
        if not self.claims(config):
            return
        data, model = config.data, config.model
        if model.class_name != _NETWORK or config.space.name != "voxel" or not data.patch:
            yield (
                f"A lesion model is a {_NETWORK} on patches of voxels. Use experiment=lesions, or "
                "the file that `unet3d audit --insert` writes."
            )
            return
        factors = model.options.get("factors")
        is_listed = isinstance(factors, list) and len(factors) == 3
        if not (is_listed and all(type(each) is int and each > 0 for each in factors or ())):
            yield f"model.factors is {factors}. Use three whole numbers, as in [1,4,4]."
        elif any(side % factor for side, factor in zip(data.patch, factors or (), strict=True)):
            yield f"data.patch is {data.patch}. Use multiples of model.factors, {factors}."
        if not data.spacing:
            yield "A lesion model works at its scans' own spacing. Set data.spacing."
        if len(data.channels or ()) > 1:
            yield "A lesion model draws into one image of each case. Name one in data.channels."

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.lesions.proposal import LesionProposer, inserting

        if "insert" in request.flags:
            return LesionProposer(inserting(request))
        return LesionProposer(request) if self.claims(request.config) else None

    def blueprint(self, config: Config) -> type[Blueprint]:
        from unet3d.kinds.lesions.blueprint import LesionBlueprint

        return LesionBlueprint

    def pipeline(self) -> type[VolumePipeline]:
        from unet3d.kinds.lesions.pipeline import LesionPipeline

        return LesionPipeline

    def sampling_job(self) -> type[SamplingJob]:
        from unet3d.kinds.lesions.sampling import InsertionJob

        return InsertionJob

    def report(
        self, run: TrainedRun, options: EvaluationOptions, pipeline: VolumePipeline | None = None
    ) -> Report:
        from unet3d.kinds.lesions.evaluation import report_on

        return report_on(run, pipeline or run.pipeline(), options)


KIND = Lesions()
