"""A model that turns one image into another: MR into CT, thick slices into thin, noisy into clean.

Any condition that needs a `source` makes such a model, a user's own too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from unet3d.kinds.single import Single

if TYPE_CHECKING:
    from unet3d.config.schema import Config
    from unet3d.evaluation.report.report import Report
    from unet3d.jobs.evaluate.compare import Contestant
    from unet3d.jobs.evaluate.job import EvaluationOptions
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.jobs.trained_run import TrainedRun
    from unet3d.pipeline import VolumePipeline

_RESTORERS = ("unet3d.ThickSlices", "unet3d.NoisyScan")
_LINEAR_SCALE = "unet3d.IntensityScale"


class Translation(Single):
    title = "a model that translates images"

    def claims(self, config: Config) -> bool:
        return config.condition.class_name in ("unet3d.ByImage", *_RESTORERS)

    def recognises(self, pipeline: VolumePipeline) -> bool:
        return pipeline.denoiser.conditioner.translates_images

    def problems(self, config: Config) -> Iterator[str]:
        data, name = config.data, config.condition.class_name
        if name in _RESTORERS and data.intensity.class_name != _LINEAR_SCALE:
            yield f"{name} needs data.intensity._target_={_LINEAR_SCALE}. Set it."
        if name in _RESTORERS and data.source_modality not in (None, data.modality):
            yield f"{name} makes its sources itself. Use data.source_modality=null."

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.translation.proposal import TranslationProposer

        if not self.claims(request.config):
            return None
        return TranslationProposer(replace(request, task="translate" if request.writes else None))

    def report(
        self, run: TrainedRun, options: EvaluationOptions, pipeline: VolumePipeline | None = None
    ) -> Report:
        from unet3d.kinds.translation.evaluation import report_on

        return report_on(run, pipeline or run.pipeline(), options)

    def contestant(self) -> type[Contestant]:
        from unet3d.kinds.translation.evaluation import PairedContestant

        return PairedContestant


KIND = Translation()
