"""The interface between the verbs and a kind of model. Each kind has a folder in `kinds/`.

This module and each kind's `__init__.py` import no torch, so that `--help` and the refusal of a
bad config are quick.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from unet3d.runtime.errors import InputError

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


class Part(NamedTuple):
    """An ordinary run, with its own `run.dir`, that is one of several which make up a model."""

    title: str
    config: Config


class ModelKind(Protocol):
    """`kinds.single.Single` implements all of this. A new kind extends it, and overrides some."""

    title: str  # Such as "a cascade".
    flags: Mapping[str, Mapping[str, dict[str, Any]]]  # By verb, with argparse's settings for each.
    refusals: Mapping[str, str]  # Why it cannot "sample" or "compare". `{path}` is the run's.

    def claims(self, config: Config) -> bool:
        """Whether this config trains such a model."""

    def recognises(self, pipeline: VolumePipeline) -> bool:
        """Whether this pipeline is such a model."""

    def problems(self, config: Config) -> Iterable[str]:
        """Say which of the kind's keys cannot work together. Every kind sees every config."""

    def propose(self, request: Request) -> Proposer | None:
        """Return what fits a config to the user's scans, or None if the kind does not suit."""

    def parts(self, config: Config, folder: Path) -> Sequence[Part]:
        """Return the runs to train in turn, or none if the config is itself an ordinary run."""

    def blueprint(self, config: Config) -> type[Blueprint]:
        """Return the class that fits a run to its cohort, and builds its network and its task."""

    def pipeline(self) -> type[VolumePipeline]:
        """Return the class that loads such a model and samples from it."""

    def sampling_job(self) -> type[SamplingJob]:
        """Return the class that names the samples' labels, writes them and pictures them."""

    def report(
        self, run: TrainedRun, options: EvaluationOptions, pipeline: VolumePipeline | None = None
    ) -> Report:
        """Evaluate a run. `pipeline` is its model, if that is loaded already."""

    def contestant(self) -> type[Contestant]:
        """Return the class that measures a run for a comparison with others."""


def all_kinds() -> list[ModelKind]:
    return [import_module(name).KIND for name in import_module("unet3d.kinds").KINDS]


def kind_of(config: Config) -> ModelKind:
    return next(kind for kind in all_kinds() if kind.claims(config))


def kind_of_model(pipeline: VolumePipeline) -> ModelKind:
    *special, plain = all_kinds()
    return next((kind for kind in special if kind.recognises(pipeline)), plain)


def require_able(kind: ModelKind, action: str, path: Path) -> None:
    if action in kind.refusals:
        raise InputError(kind.refusals[action].format(path=path))
