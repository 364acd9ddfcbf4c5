"""The pipeline's parts, and how they are saved and loaded."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from diffusers.models.modeling_utils import ModelMixin
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from diffusers.schedulers.scheduling_utils import SchedulerMixin

from unet3d.data.intensity import DEFAULT_SCALE, make_scale
from unet3d.data.preprocess import Preprocessing
from unet3d.data.sample import File
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.loss import make_loss
from unet3d.diffusion.process import Objective
from unet3d.diffusion.samplers import require_same_process, sampler_of
from unet3d.diffusion.spaces import make_space
from unet3d.models.network import Network
from unet3d.pipeline import exports
from unet3d.runtime import plugins
from unet3d.runtime.formats import check_version
from unet3d.runtime.plugins import TARGET
from unet3d.structs import Geometry, Modality, Vocabulary

_NETWORK_OPTIONS = ("torch_dtype", "dtype", "variant", "use_safetensors")


def _portable(section: dict[str, Any]) -> dict[str, Any]:
    return section | {TARGET: plugins.portable(section[TARGET])} if section.get(TARGET) else section


class PipelineBase(DiffusionPipeline):
    unet: Network
    scheduler: DDPMScheduler
    autoencoder: ModelMixin | None
    guide: Network | None
    _optional_components: ClassVar[list[str]] = ["autoencoder", "guide"]

    def __init__(
        self,
        unet: Network,
        scheduler: SchedulerMixin,
        shape: list[int] | tuple[int, ...] | None = None,
        spacing: list[float] | tuple[float, ...] = (1.0, 1.0, 1.0),
        window: list[float] | tuple[float, ...] = (-1000.0, 1000.0),
        *,
        space: dict | None = None,
        condition: dict | None = None,
        vocabulary: dict | None = None,
        framing: dict | None = None,
        sampler: str | None = None,
        sampling_steps: int = 1000,
        step_placement: str = "quadratic",
        guide: Network | None = None,
        autoguidance: float = 1.0,
        times: str = "uniform",
        min_snr: float | None = None,
        patch: list[int] | tuple[int, ...] | None = None,
        autoencoder: ModelMixin | None = None,
        loss: dict | None = None,
        intensity: dict | None = None,
        modality: str = "ct",
        trained_on: str = "scans",
        step: int | None = None,
        network: dict | None = None,
        channels: dict | None = None,
        format_version: int = exports.FORMAT_VERSION,
    ) -> None:
        """
        Args:
            unet: The denoising network, of any architecture.
            scheduler: The noise schedule and the target that `unet` was trained on.
            shape: Depth, height and width in voxels. By default, the size recorded in `unet`.
            spacing: Voxel size in mm, in the same order.
            window: The values that -1 and 1 stand for.
            space: What diffusion runs on: the `space` section of the config. By default, voxels.
            condition: What the model is told: the `condition` section of the config.
            vocabulary: Its `labels` by name, the `ignored` label values, and its `classes`.
            framing: How scans were put on the grid: `spacing`, `crop`, `channels` and so on.
            sampler: The default one: `ddpm`, `ddim`, `dpm++` or `dpm++sde`. By default, the
                scheduler's own.
            sampling_steps: The default number of sampling steps.
            step_placement: Where those steps fall: `quadratic` or `karras`.
            guide: `unet` as it was earlier in its training, for autoguidance.
            autoguidance: The default weight of that guidance. 1 is none.
            times: How `loss` draws timesteps: `uniform`, `logit-normal` or `last`.
            min_snr: The cap of min-SNR weighting in `loss`, if it is used.
            patch: The size of the training patches, if the model was trained on patches.
            autoencoder: The frozen autoencoder of a latent space.
            loss: The `loss` section of the config. By default, the squared error.
            intensity: The `data.intensity` section of the config. By default, linear.
            modality: `ct`, `mr` or `pet`.
            trained_on: `phantoms` or `scans`, for the record in each sample's header.
            step: How many steps of training the weights have had, if that is known.
            network, channels, format_version: Written when it is saved. Leave them unset.
        """
        super().__init__()
        check_version("The pipeline's model_index.json", format_version, exports.FORMAT_VERSION)
        space, condition = space or {"name": "voxel"}, {"name": "none", **(condition or {})}
        loss, intensity = loss or {TARGET: "unet3d.SquaredError"}, intensity or DEFAULT_SCALE
        self.register_modules(unet=unet, scheduler=scheduler, autoencoder=autoencoder, guide=guide)
        self.register_to_config(
            shape=list(shape or unet.recorded_shape()),
            spacing=list(spacing),
            window=list(window),
            space=space,
            condition=_portable(condition),
            vocabulary=vocabulary or {},
            framing=framing or {},
            sampler=sampler or sampler_of(scheduler) or "ddpm",
            sampling_steps=sampling_steps,
            step_placement=step_placement,
            autoguidance=autoguidance,
            times=times,
            min_snr=min_snr,
            patch=patch and list(patch),
            loss=_portable(loss),
            intensity=_portable(intensity),
            modality=str(modality),
            trained_on=trained_on,
            step=step,
            format_version=exports.FORMAT_VERSION,
        )
        known = Vocabulary(**self.config["vocabulary"])
        # JSON does not keep the labels' order.
        known = replace(known, labels=dict(sorted(known.labels.items(), key=lambda item: item[1])))
        self.trained_scheduler = scheduler  # A replacement chooses only the sampler.
        self.scale = make_scale(intensity, self.geometry.window, self.geometry.modality)
        self.denoiser = Denoiser(
            make_space({**space, "autoencoder": autoencoder}),
            Objective(scheduler, times, min_snr),
            make_conditioner(condition, known, self.geometry.window),
            make_loss(loss),
            patch,
            unet.vector_length(),
            condition.get("drop_probability", 0.0),
            self.preprocessing.channels[1:],
            self.geometry.shape,
        )

    @property
    def geometry(self) -> Geometry:
        shape, spacing, window = (tuple(self.config[key]) for key in ("shape", "spacing", "window"))
        return Geometry(shape, spacing, window, Modality(self.config["modality"]))

    @property
    def preprocessing(self) -> Preprocessing:
        shape, window = self.geometry.shape, self.geometry.window
        return Preprocessing(shape, window, intensity=self.scale, **self.config["framing"])

    def note_step(self, step: int) -> None:
        self.register_to_config(step=step)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name == "scheduler"
            and "trained_scheduler" in vars(self)
            and value is not self.scheduler
        ):
            require_same_process(value, self.trained_scheduler)
            self.register_to_config(sampler=sampler_of(value))
        super().__setattr__(name, value)

    def save_pretrained(self, save_directory: File, *arguments: Any, **options: Any) -> None:
        """Also records each part's real class, and copies the files of a user's own classes."""
        denoiser, network = self.denoiser, type(getattr(self.unet, "_orig_mod", self.unet))
        target = plugins.target_of(network)
        # By their public names, so that the modules are free to move.
        self.register_to_config(
            unet=("unet3d", network.__name__ if plugins.is_own(target) else "Network"),
            network={TARGET: target},
            channels=asdict(denoiser.channels()),
        )
        self.register_to_config(guide=(None, None) if self.guide is None else self.config["unet"])
        if self.autoencoder is not None:
            self.register_to_config(autoencoder=("unet3d", type(self.autoencoder).__name__))
        code = Path(save_directory, exports.CODE)
        for kind in (network, *map(type, (denoiser.criterion, denoiser.conditioner, self.scale))):
            for name, source in plugins.source_of(kind).items():
                code.mkdir(parents=True, exist_ok=True)
                (code / name).write_bytes(source)
        twin = copy.copy(self)  # DPM-Solver alters a schedule that ends in pure noise.
        DiffusionPipeline.__setattr__(twin, "scheduler", self.trained_scheduler)
        if self.guide is None:  # The export states the weight that it will sample with.
            twin.register_to_config(autoguidance=1.0)
        DiffusionPipeline.save_pretrained(twin, save_directory, *arguments, **options)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: File, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Load a run folder, the `model` folder inside one, or a model on the Hugging Face hub.

        Classes from outside unet3d are loaded only with `trust_remote_code`, since that runs them.
        """
        path = Path(pretrained_model_name_or_path).expanduser()
        hub_options = {key: options.pop(key) for key in exports.HUB_OPTIONS if key in options}
        if not path.exists() and isinstance(pretrained_model_name_or_path, str):
            path = exports.download(pretrained_model_name_or_path, **hub_options)
        folder = exports.find_export(path)
        record = exports.read_index(folder)
        plugins.require_own_class(folder, record["_class_name"], cls)
        if "unet" in options:
            record.pop("network", None)
            options.setdefault("guide", None)  # The stored one belongs to the stored network.
        sections = exports.trusted_plugins(folder, record, trust_remote_code)
        exports.require_whole(folder)
        if record["unet"][1] == "Network" and "network" in sections:
            kind = plugins.find_class("model", sections["network"][TARGET], Network)
            shared = {key: options[key] for key in _NETWORK_OPTIONS if key in options}
            for part in exports.NETWORKS:
                if part not in options and any(record.get(part, ())):
                    # Without that, buffers that are not saved would stay empty.
                    options[part] = kind.from_pretrained(
                        folder / part, low_cpu_mem_usage=False, **shared
                    )
        scheduler = options.pop("scheduler", None)
        pipeline = super().from_pretrained(folder, **(sections | options))
        for part in filter(None, (pipeline.unet, pipeline.guide, pipeline.autoencoder)):
            # Mapped weights are aligned as their file is, and some CPUs then round differently.
            for weight in part.parameters():
                weight.data = weight.data.clone()
        if scheduler is not None:
            pipeline.scheduler = scheduler
            pipeline.register_to_config(sampler=options.get("sampler") or sampler_of(scheduler))
        return pipeline
