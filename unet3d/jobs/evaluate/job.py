"""Evaluate one run, one exported model or one folder of samples."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from unet3d.evaluation.measurements import EvaluationSet, measure
from unet3d.evaluation.metrics.extractors import (
    DEFAULT_NETWORK,
    PretrainedNetwork,
    UnavailableError,
    load_network,
)
from unet3d.evaluation.metrics.label_fit import Training, label_fit
from unet3d.evaluation.report.report import Report
from unet3d.evaluation.report.samples import sample_report
from unet3d.evaluation.standard_figures import standard_figures, usable_count
from unet3d.jobs.bare_export import BareExport
from unet3d.jobs.evaluate.folders import set_of_folders
from unet3d.jobs.options import ModelOptions
from unet3d.jobs.trained_run import TrainedRun, run_folder_of
from unet3d.model_kind import kind_of, kind_of_model
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import say
from unet3d.runtime.devices import cpu_has_bf16
from unet3d.runtime.errors import InputError
from unet3d.structs import Window

NO_NETWORK = "none"


@dataclass(frozen=True)
class EvaluationOptions(ModelOptions):
    """Named as the flags of `unet3d evaluate` are."""

    count: int | None = None
    real: Path | None = None
    synthetic: Path | None = None
    held_out: Path | None = None
    window: Window | None = None
    modality: str | None = None
    extractor: str | None = None
    segmenter_steps: int = 0
    shareable: bool = False

    @cached_property
    def network(self) -> PretrainedNetwork | None:
        """The one that the user has named."""
        if self.extractor in (None, NO_NETWORK):
            return None
        return load_network(self.extractor, self.hardware()[0])

    @cached_property
    def standard_network(self) -> tuple[PretrainedNetwork | None, str]:
        """The named one or the default one, and what a report lacks if that cannot be had."""
        if self.extractor is not None:
            return self.network, ""
        try:
            return load_network(DEFAULT_NETWORK, self.hardware()[0]), ""
        except UnavailableError as error:
            say(f"Warning: {error.cause}.")
            return None, (
                "The Fréchet distances, KID, precision, recall, density and coverage "
                f"are missing, since {DEFAULT_NETWORK} could not be loaded. Without a network, "
                "copy its folder from another machine, and name that with `--extractor`."
            )

    @property
    def segmenter(self) -> Training:
        device, precision = self.hardware()
        if self.precision == "auto" and device.type == "cpu" and cpu_has_bf16():
            precision = "bf16"
        return Training(self.segmenter_steps, device, precision)

    def count_for(self, pipeline: VolumePipeline) -> int:
        return self.count or (4 if pipeline.denoiser.conditioner.translates_images else 32)

    def prepare(self, run: TrainedRun, pipeline: VolumePipeline) -> tuple[SamplingSettings, str]:
        """Move a model to the device. Return how to sample from it, and in which precision."""
        chosen = replace(self, precision=run.precision(self.precision))
        device, precision = chosen.checked_hardware(pipeline.unet)
        return pipeline.to(device).sampling_settings(self.seed, self.steps), precision

    def open(self, path: Path) -> TrainedRun:
        given = (path, self.checkpoint, self.real)
        if run_folder_of(path) is None:
            return BareExport(
                *given, trust_remote_code=self.trust_remote_code, held_out=self.held_out
            )
        if self.held_out:
            raise InputError("A run has its own held-out scans. Drop --held-out.")
        return TrainedRun(*given, trust_remote_code=self.trust_remote_code)


def report_on_samples(evaluated: EvaluationSet, options: EvaluationOptions) -> Report:
    real, synthetic = evaluated.real_scans, evaluated.synthetic
    network, missing = options.standard_network if usable_count(real, synthetic) else (None, "")
    standard = standard_figures(real, synthetic, evaluated.real.geometry, network, missing)
    fit = label_fit(evaluated.real, synthetic, evaluated.sample_labels, options.segmenter)
    return sample_report(measure(evaluated, standard, fit), options.shareable)


def evaluate_one(path: Path | None, options: EvaluationOptions) -> Report:
    """Without the `path` of a run or a model, the folders in `options` are evaluated."""
    _ = options.network  # A wrong --extractor is refused before anything is sampled.
    if path is None:
        assert options.real
        assert options.synthetic
        folders = options.real, options.held_out, options.synthetic
        evaluated = set_of_folders(*folders, options.window, options.modality or "ct")
        return report_on_samples(evaluated, options)
    run = options.open(path)
    if not run.samples:
        return kind_of(run.config).report(run, options)
    pipeline = run.pipeline()
    return kind_of_model(pipeline).report(run, options, pipeline)
