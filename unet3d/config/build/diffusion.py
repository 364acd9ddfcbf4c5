"""Build the parts of a diffusion run: its space, condition, network, task and pipeline."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler

from unet3d.config.build.encodings import prepare_space
from unet3d.config.build.spaces import export_with_same_latents, open_space
from unet3d.config.data import intensity_scale, preprocessing
from unet3d.config.schema import UNET, Config
from unet3d.config.source_model import trained_on
from unet3d.config.spec import spec_of
from unet3d.data.cohort.cases import Cohort
from unet3d.data.stream.patches import Preference
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.diffusion.denoiser import Denoiser, network_channels, prediction_in
from unet3d.diffusion.loss import make_loss
from unet3d.diffusion.process import Objective
from unet3d.diffusion.schedules import make_scheduler, shift_for
from unet3d.diffusion.spaces.base import Space
from unet3d.evaluation.metrics.denoising import ErrorMeter
from unet3d.models.network import Network
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.errors import InputError
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.plugins import arguments_for, find_class
from unet3d.runtime.seeding import seed_default_generator
from unet3d.structs import MASK, Channels, Kind, Vocabulary, encoded_shape
from unet3d.training.state import Export, Task

_ASSUMED_LABELS = 8
_FRAMING = ("spacing", "crop", "crop_margin", "check_hu", "trust", "mask_alignment")
_DECLARED = ("hu_slope", "hu_intercept")
_IF_SET = ("channels", "source_modality", "spacing_tolerance")


@dataclass(frozen=True)
class Blueprint:
    """A kind of model extends this class wherever it builds or fits something else."""

    config: Config
    cohort: Cohort | None = None  # Without one, as in planning, a cohort of usual size is assumed.
    resumed_export: Path | None = None  # The run's own model, if the run resumes.
    opened_space: Space | None = None  # Saves reading an autoencoder again.

    patch_key: ClassVar[str] = "data.patch"
    pipeline_class: ClassVar[type[VolumePipeline]] = VolumePipeline
    samples: ClassVar[bool] = True
    # Whether the network trains on patches, and then takes any size in one pass.
    is_local: ClassVar[bool] = False
    patches_prefer: ClassVar[Preference] = "anything"

    def with_config(self, config: Config) -> Self:
        """Return one for the same cohort, with the settings that the planner wants to try."""
        space = self.space if config.space == self.config.space else None
        return replace(self, config=config, opened_space=space)

    def with_cohort(self, cohort: Cohort) -> Self:
        return replace(self, cohort=cohort, opened_space=self.space)

    def fit(self, folder: Path, device: torch.device, group: Group, heartbeat: Heartbeat) -> Self:
        """Return one with all that is computed from the cohort before the first step.

        Every rank calls it, and `folder` may keep the work. Here that is a latent space's encodings
        and their statistics, which the cache and the export keep.
        """
        fitted_in = self.resumed_export or export_with_same_latents(self.config, self.space)
        space, cohort = prepare_space(self.space, self.cases, device, group, heartbeat, fitted_in)
        return replace(self, cohort=cohort, opened_space=space)

    def rehearsal(self) -> Self:
        """Return one to time steps with. Where `fit` is slow, it has only some of the cases."""
        return self

    @property
    def cases(self) -> Cohort:
        assert self.cohort is not None, "Only planning does without a cohort."
        return self.cohort

    @cached_property
    def space(self) -> Space:
        return self.opened_space or open_space(self.config, self.resumed_export)

    @property
    def patch(self) -> list[int] | None:
        """The part of a volume that a step takes, if not all of it."""
        return self.config.data.patch and self.config.data.example_shape

    @property
    def method(self) -> str:
        space, diffusion = self.config.space, self.config.diffusion
        return f"{space.name} space, target {diffusion.target}, {diffusion.schedule} schedule"

    @property
    def shift(self) -> float:
        """The schedule's shift: the config's, or else what this many positions need."""
        positions = math.prod(encoded_shape(self.config.data.shape, self.space.factors))
        return self.config.diffusion.shift or shift_for(positions)

    @property
    def width_key(self) -> str:
        return "model.block_out_channels" if self.config.model.class_name == UNET else "layers"

    def condition_settings(self) -> dict[str, Any]:
        return self.config.condition.settings()

    def unfitted_conditioner(self) -> Conditioner:
        return self.pipeline_class.make_conditioner(self.condition_settings(), Vocabulary())

    def reads(self) -> dict[str, Kind]:
        extra = dict.fromkeys(self.extra_channels, Kind.IMAGE)
        return self.unfitted_conditioner().vocabulary.reads | extra

    @property
    def extra_channels(self) -> list[str]:
        return (self.config.data.channels or [])[1:]

    def streamed(self) -> Mapping[str, Kind]:
        """Return what a training example holds besides its scan."""
        return self.cases.vocabulary.reads

    def case_needs(self) -> dict[str, Any]:
        """What the condition reads of each case, and which of that a case may lack."""
        optional = [] if self.unfitted_conditioner().needs_every_mask else [MASK]
        return {"reads": self.reads(), "optional": optional}

    @cached_property
    def conditioner(self) -> Conditioner:
        """Fitted to the training cases, or for planning to a stand-in of about the right size."""
        if self.cohort:
            vocabulary, cases = self.cohort.vocabulary, [c.metadata for c in self.cohort.training]
        else:
            count = 1 + len(self.config.data.labels or range(_ASSUMED_LABELS))
            labels, reads = {str(value): value for value in range(count)}, self.reads()
            vocabulary = Vocabulary(labels, classes=list(labels))
            cases = [
                {name: float(label) if reads[name] == Kind.NUMBER else label for name in reads}
                for label in labels
            ]
        conditioner = self.pipeline_class.make_conditioner(self.condition_settings(), vocabulary)
        before, fitted = dict(vars(conditioner)), conditioner.fit(cases)
        if kept := [k for k, v in vars(conditioner).items() if before.get(k, ...) is not v]:
            raise InputError(
                f"condition._target_: fit sets self.{kept[0]}, which would not be exported. Return "
                "what it learns instead, and read that from self.fitted."
            )
        try:
            conditioner.fitted = json.loads(json.dumps(fitted))  # As it will be when loaded.
        except TypeError as error:
            raise InputError(
                f"condition._target_: fit must return plain values. {error}."
            ) from None
        return conditioner

    def channels(self) -> Channels:
        own, data = self.conditioner.channel_names(self.space), self.config.data
        if self.conditioner.reads and own == Channels():
            raise InputError("condition._target_: it names no channel. Define channel_names.")
        return network_channels(
            self.space,
            own,
            on_patches=bool(self.patch) and not self.is_local,
            augmentation_labels=data.augment.tell_model,
            affine_labels=data.augment.affine_probability > 0,
            extra_channels=self.extra_channels,
        )

    def network_class(self) -> tuple[type[Network], dict[str, Any]]:
        """Return the network's class, and the arguments to build it with."""
        model = self.config.model
        kind = find_class("model", str(model.class_name), Network)
        grid = encoded_shape(self.patch or self.config.data.shape, self.space.factors)
        sizes = kind.size_arguments(self.channels(), grid)
        unet_keys = [field.name for field in fields(model)]
        return kind, arguments_for("model", kind, model.settings() | sizes, unet_keys)

    def network(self) -> Network:
        """Build the network, with the same initial weights on every rank."""
        (kind, arguments), hardware = self.network_class(), self.config.hardware
        seed_default_generator(self.config.seed, "weights", device=torch.device("cpu"))
        network = kind(**arguments)
        network.set_fused(hardware.fused)
        if hardware.gradient_checkpointing:
            network.checkpoint_blocks(hardware.checkpoint_levels)
        return network

    def export(self, network: Any) -> Export:
        return self.pipeline(network)

    def task(self, network: Any) -> Task:
        config, data = self.config, preprocessing(self.config.data)
        condition = self.condition_settings() | {"fitted": self.conditioner.fitted}
        return Denoiser(
            space=self.space,
            objective=Objective(self.scheduler(), config.diffusion.times, config.diffusion.min_snr),
            conditioner=self.pipeline_class.make_conditioner(
                condition, self.cases.vocabulary, data.window, data.scale.normalise
            ),
            criterion=make_loss(config.loss.settings()),
            patch=None if self.is_local else config.data.patch,
            vector_length=network.vector_length(),
            drop_probability=config.condition.drop_probability,
            extra_channels=self.extra_channels,
            shape=None if self.is_local else data.shape,
        )

    def scheduler(self) -> DDPMScheduler:
        diffusion = self.config.diffusion
        return make_scheduler(
            diffusion.timesteps,
            diffusion.schedule,
            diffusion.target,
            diffusion.zero_terminal_snr,
            self.shift,
        )

    def error_meter(self, task: Any) -> ErrorMeter | None:
        return ErrorMeter(task, intensity_scale(self.config.data)) if self.samples else None

    def pipeline(self, network: Network) -> VolumePipeline:
        config, cohort, diffusion = self.config, self.cases, self.config.diffusion
        geometry = cohort.geometry(preprocessing(config.data))
        space = {"name": config.space.name, **vars(self.space)}
        autoencoder = space.pop("autoencoder", None)
        return self.pipeline_class(
            network,
            self.scheduler(),
            **asdict(geometry),
            space=space,
            condition=self.condition_settings() | {"fitted": self.conditioner.fitted},
            vocabulary=asdict(cohort.vocabulary),
            framing={key: getattr(config.data, key) for key in (*_FRAMING, *_DECLARED)}
            | {key: value for key in _IF_SET if (value := getattr(config.data, key))}
            | ({"pooling": config.data.pooling} if max(config.data.pooling) > 1 else {})
            | {"crop_label": cohort.crop_label},
            sampler=diffusion.sampler,
            sampling_steps=diffusion.sampling_steps,
            step_placement=diffusion.step_placement,
            autoguidance=diffusion.autoguidance,
            times=diffusion.times,
            min_snr=diffusion.min_snr,
            patch=None if self.is_local else config.data.patch,
            autoencoder=autoencoder,
            loss=config.loss.settings(),
            intensity=config.data.intensity.settings(),
            trained_on=trained_on(config, self.resumed_export),
            spec=spec_of(config, self.shift),
        )

    # The planner counts these on tensors that have shapes but no values, and times them on a CPU.

    def trial_prediction(self, network: Any, batch_size: int) -> torch.Tensor:
        channels = self.channels()
        grid = encoded_shape(self.patch or self.config.data.shape, self.space.factors)
        sample = torch.zeros(batch_size, len(channels.inputs), *grid)
        vector = torch.zeros(batch_size, len(channels.vector))
        output = network(sample, torch.zeros(batch_size, dtype=torch.long), vector)
        return prediction_in(output, (batch_size, len(channels.outputs), *grid))

    def trial_loss(self, network: Any) -> torch.Tensor:
        prediction = self.trial_prediction(network, self.config.train.batch_size)
        return (prediction - torch.zeros(prediction.shape)).square().mean()

    def preview_space(self) -> Space:
        """The space that previews are decoded from."""
        return self.space
