"""An autoencoder, whose latents a later diffusion model learns with `space=latent`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unet3d.kinds.single import Single

if TYPE_CHECKING:
    from unet3d.config.build import Blueprint
    from unet3d.config.schema import Config
    from unet3d.evaluation.report.report import Report
    from unet3d.jobs.evaluate.job import EvaluationOptions
    from unet3d.jobs.propose.proposer import Proposer
    from unet3d.jobs.propose.request import Request
    from unet3d.jobs.trained_run import TrainedRun
    from unet3d.pipeline import VolumePipeline


class Autoencoder(Single):
    title = "an autoencoder"
    refusals = {
        "sample": "{path} is an autoencoder, which cannot sample. Train a diffusion model with "
        "space=latent space.autoencoder={path}.",
        "compare": "{path} is an autoencoder. Evaluate it on its own.",
    }

    def claims(self, config: Config) -> bool:
        return config.trains_autoencoder

    def propose(self, request: Request) -> Proposer | None:
        from unet3d.kinds.single.proposal import SingleProposer

        return SingleProposer(request) if self.claims(request.config) else None

    def blueprint(self, config: Config) -> type[Blueprint]:
        from unet3d.kinds.autoencoder.blueprint import AutoencoderBlueprint

        return AutoencoderBlueprint

    def report(
        self, run: TrainedRun, options: EvaluationOptions, pipeline: VolumePipeline | None = None
    ) -> Report:
        from unet3d.kinds.autoencoder.evaluation import report_on

        return report_on(run, options)


KIND = Autoencoder()
