"""One diffusion model that draws whole scans. Every other kind starts from this one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unet3d.model_kind import ModelKind, Part

if TYPE_CHECKING:
    from unet3d.config.build import Blueprint
    from unet3d.config.schema import Config
    from unet3d.evaluation.report.report import Report
    from unet3d.jobs.evaluate.compare import Contestant
    from unet3d.jobs.evaluate.job import EvaluationOptions
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.jobs.sample.job import SamplingJob
    from unet3d.jobs.trained_run import TrainedRun
    from unet3d.pipeline import VolumePipeline


class Single(ModelKind):
    title = "a single model"
    flags: Mapping[str, Mapping[str, dict[str, Any]]] = {}
    refusals: Mapping[str, str] = {}

    def claims(self, config: Config) -> bool:
        return True

    def recognises(self, pipeline: VolumePipeline) -> bool:
        """A kind with a pipeline class of its own is known by that class."""
        return self.pipeline() is not Single().pipeline() and isinstance(pipeline, self.pipeline())

    def problems(self, config: Config) -> Iterable[str]:
        return ()

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.single.proposal import SingleProposer

        return SingleProposer.with_any_labels(request) if self.claims(request.config) else None

    def parts(self, config: Config, folder: Path) -> Sequence[Part]:
        return ()

    def blueprint(self, config: Config) -> type[Blueprint]:
        from unet3d.config.build import Blueprint

        return Blueprint

    def pipeline(self) -> type[VolumePipeline]:
        from unet3d.pipeline import VolumePipeline

        return VolumePipeline

    def sampling_job(self) -> type[SamplingJob]:
        from unet3d.jobs.sample.job import SamplingJob

        return SamplingJob

    def report(
        self, run: TrainedRun, options: EvaluationOptions, pipeline: VolumePipeline | None = None
    ) -> Report:
        from unet3d.kinds.single.evaluation import report_on

        return report_on(run, pipeline or run.pipeline(), options)

    def contestant(self) -> type[Contestant]:
        from unet3d.jobs.evaluate.compare import Contestant

        return Contestant


KIND = Single()
