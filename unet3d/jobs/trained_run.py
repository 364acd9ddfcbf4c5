"""Open a run for sampling or evaluation: its model, its checkpoints and the scans it saw."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers.utils.logging
import torch
from safetensors import SafetensorError
from torch import nn

from unet3d.config.data import preprocessing
from unet3d.config.schema import Config
from unet3d.config.stored import WHOLE_CONFIG, part_folder, stored_config, whole_folder
from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.restore import MatchedSplit, cohort_changes, restore_cohort
from unet3d.data.cohort.stored import read_split
from unet3d.data.cohort.survey import Survey
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.evaluation.metrics.anatomy import FEWEST_MASKS, AnatomyCheck, measure_cases
from unet3d.evaluation.scans import RealScans
from unet3d.jobs.checkpoints import Checkpoint, latest_progress, open_checkpoint
from unet3d.jobs.cohort import described, matched_split, survey_data
from unet3d.model_kind import kind_of, require_able
from unet3d.models.network import Network, with_weights
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import CODE, INDEX, find_export, read_index
from unet3d.runtime.devices import cpu_has_bf16
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError, JobError, bullet_list
from unet3d.runtime.folders import checkpoint_steps
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.plugins import locate, portable, require_trust
from unet3d.runtime.upgrades import upgrade_data_root


def run_folder_of(path: Path) -> Path | None:
    """`path` is a run or an exported model, which may lie in its run."""
    folder = path if (path / "split.json").is_file() else find_export(path).absolute().parent
    return folder if (folder / "split.json").is_file() else None


@dataclass(frozen=True)
class TrainedRun:
    """`root` is where the data is now, if it moved.

    `checkpoint` is "latest", "best" or a step. None is the best if the run scored its samples, and
    else the latest.
    """

    path: Path
    checkpoint: str | None = None
    root: Path | None = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    trust_remote_code: bool = False

    @cached_property
    def folder(self) -> Path:
        if (folder := run_folder_of(self.path)) is None:
            raise InputError(
                f"{self.path} is a model without its run folder, which records its checkpoints "
                "and its scans. Give the run folder."
            )
        return folder

    @cached_property
    def config(self) -> Config:
        config = stored_config(self.folder / "config.yaml")
        targets = [str(section.class_name) for section in config.plugins]
        require_trust(self.folder, targets, self.trust_remote_code)
        for section, target in zip(config.plugins, targets, strict=True):
            exported = locate(portable(target), [self.folder / "model" / CODE])
            section.class_name = target if exported == portable(target) else exported
        root = self.root
        if root is None and config.data.root:
            root = upgrade_data_root(config.data.root, self.folder)
        return replace(config, data=replace(config.data, root=str(root) if root else None))

    @property
    def recipe(self) -> Config:
        """Its config as the user gave it. With several parts, `config` is the last one's alone."""
        whole = self.folder / WHOLE_CONFIG
        return stored_config(whole) if whole.is_file() else self.config

    @property
    def has_first_part(self) -> bool:
        """Whether this run trained the first of its model's parts, and did not take another's."""
        first = part_folder(whole_folder(self.config, self.folder.absolute()), 0)
        return (first / "split.json").is_file()

    def precision(self, requested: str) -> str:
        """A run that trained in bf16 also samples so on a CPU that has it, several times faster."""
        if requested != "auto" or torch.cuda.is_available() or not cpu_has_bf16():
            return requested
        with suppress(InputError):  # Loading the model reports it, on all ranks together.
            if stored_config(self.folder / "config.yaml").hardware.precision == "bf16":
                return "bf16"
        return requested

    @property
    def settings(self) -> Preprocessing:
        return preprocessing(self.config.data)

    @cached_property
    def identity(self) -> str | None:
        """Names this run among all others: its first logged step holds a timing."""
        with suppress(InputError, OSError), (self.folder / "metrics.jsonl").open("rb") as metrics:
            return hashlib.sha256(metrics.readline()).hexdigest()[:32]
        return None

    @property
    def training_cases(self) -> dict[str, str] | None:
        """The training cases' digests by name, or None if the model came without its run folder."""
        with suppress(InputError):
            return read_split(self.folder).training
        return None

    @cached_property
    def _chosen(self) -> str:
        """The checkpoint's name. A model's own folder stands for the weights that it holds."""
        if self.checkpoint or (self.path / INDEX).is_file():
            return self.checkpoint or "latest"
        with suppress(InputError):
            if latest_progress(self.folder, checkpoint_steps(self.folder)).best_score is not None:
                return "best"
        return "latest"

    @cached_property
    def _takes_export(self) -> bool:
        """Whether the exported weights are those that are wanted, so that none need be read."""
        if self.checkpoint not in (None, "latest"):
            return False
        if (self.path / INDEX).is_file():
            return True
        with suppress(InputError):
            progress = latest_progress(self.folder, checkpoint_steps(self.folder))
            step = progress.best_step if self._chosen == "best" else progress.step
            return progress.best_score is None or step == self._exported_step()
        return True

    @cached_property
    def opened(self) -> Checkpoint | None:
        try:
            # What `unet3d export` wrote into the run may be of any step.
            step = self._exported_step() if self._takes_export else None
            return open_checkpoint(self.folder, str(step or self._chosen))
        except InputError:
            if self._takes_export:
                return None  # The export stands without it.
            raise

    def _exported_step(self) -> int | None:
        folders = (each for each in (self.path, self.path / "model") if (each / INDEX).is_file())
        return next((read_index(folder)["step"] for folder in folders), None)

    @property
    def other_checkpoint(self) -> Checkpoint | None:
        """The chosen checkpoint, if its weights are not those of the run's export."""
        return None if self._takes_export else self.opened

    @property
    def samples(self) -> bool:
        """Whether its model is a pipeline."""
        is_unexported_run = (self.path / "split.json").is_file() and not (
            self.path / "model" / INDEX
        ).exists()
        return not (is_unexported_run and "sample" in kind_of(self.config).refusals)

    def pipeline(self) -> VolumePipeline:
        if not self.samples:
            require_able(kind_of(self.config), "sample", self.path)
        folder, trusted = find_export(self.path), self.trust_remote_code
        diffusers.utils.logging.disable_progress_bar()
        try:
            pipeline = VolumePipeline.from_pretrained(folder, trusted, use_safetensors=True)
        except JobError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} is damaged or incomplete: {error} Copy it again.") from None
        if chosen := self.other_checkpoint:
            was_marked = pipeline.config["copies"] and pipeline.config["step"] == chosen.step
            replace(chosen, copies=chosen.copies or was_marked).load_into(pipeline)
        return pipeline

    def measured(self, model: nn.Module) -> dict[str, Any]:
        """Which weights these are, for a report."""
        step = self.opened.step if self.opened else self._exported_step()
        return {"checkpoint": self._chosen, "step": step, "model": weights_digest(model)}

    def raw_network(self, ema: Network) -> Network | None:
        return None if self.opened is None else with_weights(ema, self.opened.raw)

    @cached_property
    def survey(self) -> Survey:
        root = self.config.data.root
        if root is not None and not Path(root).exists():
            raise InputError(f"The run's scans are not at {root}. Say where they are with --real.")
        return survey_data(self.config, self.heartbeat, self.folder)

    @cached_property
    def matched(self) -> MatchedSplit:
        return matched_split(self.folder, self.survey)

    @property
    def knows_every_case(self) -> bool:
        return not self.matched.lost

    @cached_property
    def cohort(self) -> Cohort:
        split = self.matched.split
        if changes := cohort_changes(split, self.survey):
            raise InputError(
                f"The data differs from the run's.\n{bullet_list(changes)}\n"
                "Restore these files, or say where the run's scans are with --real."
            )
        return described(restore_cohort(split, self.survey), self.config, self.survey)

    def real_scans(self) -> RealScans:
        if not self.cohort.real_training:
            raise InputError(
                f"{self.folder} was trained on samples alone, so it has no real scan to be judged "
                "against. Sample from it, and give `unet3d evaluate` both --real and --synthetic."
            )
        return RealScans.of(self.cohort, self.settings)

    def anatomy_check(self) -> AnatomyCheck:
        real = self.real_scans()
        cases = measure_cases([*real.training, *real.held_out], real.labels)
        if len(cases) < FEWEST_MASKS or not real.labels:
            raise InputError(
                f"--drop-implausible needs a model that was trained with {FEWEST_MASKS} label maps "
                f"or more, and {self.folder} was not. Leave it out."
            )
        return AnatomyCheck([*cases.values()])
