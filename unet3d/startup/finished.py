"""Open a run for sampling or evaluation: its model, its checkpoints and the scans it saw."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from unet3d.config.data import preprocessing
from unet3d.config.load import stored_config
from unet3d.config.schema import Config
from unet3d.data.cohort import Cohort, cohort_changes, read_split, restore_cohort
from unet3d.data.survey import Survey
from unet3d.errors import InputError, bullet_list
from unet3d.evaluation.memorisation import Screen
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.sampling.loading import find_export, load_pipeline
from unet3d.spaces.latent import LatentSpace
from unet3d.startup.data import described, survey_data
from unet3d.training.archive import checkpoint_path, checkpoint_steps
from unet3d.training.checkpoint import find_damage, read_progress
from unet3d.training.pretrained import open_autoencoder


@dataclass(frozen=True)
class FinishedRun:
    """`checkpoint` is "latest", "best" or a step. `root` is where the data is now, if it moved."""

    path: Path
    checkpoint: str = "latest"
    root: Path | None = None

    @cached_property
    def folder(self) -> Path:
        is_run = (self.path / "split.json").is_file()
        folder = self.path if is_run else find_export(self.path).absolute().parent
        if not (folder / "split.json").is_file():
            raise InputError(
                f"{self.path} is a model without its run folder, which records its checkpoints "
                "and its scans. Give the run folder."
            )
        return folder

    @cached_property
    def config(self) -> Config:
        config = stored_config(self.folder / "config.yaml")
        return (
            replace(config, data=replace(config.data, root=str(self.root))) if self.root else config
        )

    @cached_property
    def _checkpoint_folder(self) -> Path | None:
        steps = checkpoint_steps(self.folder)
        if self.checkpoint == "latest":
            step = steps[-1] if steps else None
        elif self.checkpoint == "best":
            step = (
                read_progress(checkpoint_path(self.folder, steps[-1])).best_step if steps else None
            )
        else:
            step = int(self.checkpoint)
        if step in steps and find_damage(checkpoint_path(self.folder, step)) is None:
            return checkpoint_path(self.folder, step)
        if self.checkpoint == "latest":
            return None  # The export stands without it.
        raise InputError(
            f"--checkpoint: {self.folder} has no whole checkpoint {self.checkpoint!r}. It keeps "
            f"the steps {steps}, and has a best one only if it was validated."
        )

    def pipeline(self) -> VolumePipeline:
        if not (self.path / "model" / "model_index.json").exists() and self.is_autoencoder:
            raise InputError(
                f"{self.path} is an autoencoder, which cannot sample. Train a diffusion model with "
                f"space=latent space.autoencoder={self.path}."
            )
        pipeline = load_pipeline(self.path)
        self._choose_weights(pipeline.unet)
        return pipeline

    @property
    def is_autoencoder(self) -> bool:
        return (self.path / "split.json").is_file() and self.config.trains_autoencoder

    def autoencoder(self, device: torch.device) -> LatentSpace:
        model = open_autoencoder(self.folder, self.config.space.monai_range)
        self._choose_weights(model)
        return LatentSpace(model.to(device), self.config.space.tile)

    def _choose_weights(self, model: nn.Module) -> None:
        if self.checkpoint != "latest" and (folder := self._checkpoint_folder):
            model.load_state_dict(load_file(folder / "ema.safetensors"))

    def raw_network(self, average: nn.Module) -> nn.Module | None:
        if (folder := self._checkpoint_folder) is None:
            return None
        network = copy.deepcopy(average)
        network.load_state_dict(load_file(folder / "model.safetensors"))
        return network

    @cached_property
    def survey(self) -> Survey:
        root = self.config.data.root
        if root is not None and not Path(root).expanduser().exists():
            raise InputError(f"The run's scans are not at {root}. Say where they are with --real.")
        return survey_data(self.config, Heartbeat())

    @cached_property
    def cohort(self) -> Cohort:
        split, cases = read_split(self.folder / "split.json"), list(self.survey.cached.values())
        if changes := cohort_changes(split, cases):
            raise InputError(
                f"The data differs from the run's.\n{bullet_list(changes)}\n"
                "Restore these files, or say where the run's scans are with --real."
            )
        return described(restore_cohort(split, cases), self.config, self.survey)

    def real_scans(self) -> RealScans:
        cohort, groups = self.cohort, self.survey.group_names()
        geometry = cohort.geometry(preprocessing(self.config.data))
        training, held_out = (
            [Scan.cached(case, geometry, groups[case.name]) for case in side]
            for side in (cohort.training, cohort.validation)
        )
        return RealScans(geometry, training, held_out, cohort.vocabulary.labels)

    def screen(self) -> Screen:
        screen = Screen(self.real_scans(), self.config.data.augment.zoom_range)
        if screen.threshold is None:
            raise InputError(
                f"{self.folder} has too few scans to tell a copy from a new sample, and none held "
                "out. Treat every sample as patient data."
            )
        return screen
