"""The pipeline: prepare the inputs, denoise, and decode."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from diffusers.models.modeling_utils import ModelMixin
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor, nn

from unet3d.data.geometry.grid import centred_affine
from unet3d.data.intensity import DEFAULT_SCALE, denormalise_tensor, make_scale
from unet3d.data.preparation.preprocess import Preprocessing
from unet3d.data.sample import File, Sample
from unet3d.data.stream.examples import collate
from unet3d.data.vocabulary import show_labels
from unet3d.diffusion.conditions import make_conditioner
from unet3d.diffusion.conditions.base import Conditioner, Normalise
from unet3d.diffusion.continuation import continuing
from unet3d.diffusion.denoiser import Denoiser
from unet3d.diffusion.guidance import GuidedNetwork
from unet3d.diffusion.inversion import invert
from unet3d.diffusion.loss import make_loss
from unet3d.diffusion.noise import draw_noise
from unet3d.diffusion.process import Objective
from unet3d.diffusion.samplers import require_same_process, sampler_of
from unet3d.diffusion.sampling import Edit, reverse_process
from unet3d.diffusion.spaces import make_space
from unet3d.model_kind import all_kinds
from unet3d.models.network import Network
from unet3d.origin import Origin
from unet3d.pipeline import arguments, export
from unet3d.pipeline.inputs.examples import example_of
from unet3d.pipeline.inputs.given import OWN_MASK, GivenInputs, InputReader
from unet3d.pipeline.inputs.placing import with_other_inputs
from unet3d.pipeline.inputs.prompt import Image, Prompt
from unet3d.pipeline.inputs.scan import in_scan
from unet3d.pipeline.inputs.source import over_source
from unet3d.pipeline.inputs.steps import PlacedInputs
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import OnProgress, no_progress
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import check_version
from unet3d.runtime.plugins import TARGET
from unet3d.runtime.seeding import numpy_generator, torch_generator
from unet3d.structs import (
    EXTENDED,
    MASK,
    REGION,
    SCAN,
    SOURCE,
    Batch,
    Geometry,
    Kind,
    Modality,
    Shape,
    Tensors,
    Vocabulary,
    Volume,
    Window,
)

StepCallback = Callable[["VolumePipeline", int, Tensor, Tensors], Tensors | None]
_LARGEST_LATENT = 50  # A clean volume's latents stay below this, and values in HU do not.


@contextmanager
def _in_eval_mode(network: Network | None) -> Iterator[Any]:
    if network is None:
        yield None
        return
    # A wrapper, such as torch.compile's, would hand the call on and so be left out.
    network = network.for_sampling() if isinstance(network, Network) else network
    was_training = network.training
    try:
        yield network.eval()
    finally:
        network.train(was_training)


class VolumePipeline(DiffusionPipeline):
    """Generate CT volumes in Hounsfield units, or MR and PET volumes in relative units."""

    unet: Network
    scheduler: DDPMScheduler
    autoencoder: ModelMixin | None
    guide: Network | None
    _optional_components: ClassVar[list[str]] = ["autoencoder", "guide"]
    screen_margin: ClassVar[float] = 1.0  # Scales the ratio below which a sample is flagged.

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
        copies: bool = False,
        spec: dict | None = None,
        network: dict | None = None,
        channels: dict | None = None,
        format_version: int = export.FORMAT_VERSION,
    ) -> None:
        """
        Args:
            unet: The denoising network, of any architecture.
            scheduler: The noise schedule and the target that `unet` was trained on.
            shape: Depth, height and width in voxels. By default, the size recorded in `unet`.
            spacing: Voxel size in mm, in the same order.
            window: The values that -1 and 1 stand for.
            space: What diffusion runs on: the `space` section of the config. By default, voxels.
            condition: The `condition` section of the config.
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
            trained_on: `scans`, `phantoms` or `scans and phantoms`, fine-tuning included.
            step: How many steps of training the weights have had, if that is known.
            copies: Whether the weights were seen to copy training scans.
            spec: The config keys that it was trained with, which fine-tuning starts from.
            network, channels, format_version: Written when it is saved. Leave them unset.
        """
        super().__init__()
        check_version("The pipeline's model_index.json", format_version, export.FORMAT_VERSION)
        space = space or {"name": "voxel"}
        condition = {"name": "none", **(condition or {})}
        loss = loss or {TARGET: "unet3d.SquaredError"}
        intensity = intensity or DEFAULT_SCALE
        self.register_modules(unet=unet, scheduler=scheduler, autoencoder=autoencoder, guide=guide)
        self.register_to_config(
            shape=list(shape or unet.recorded_shape()),
            spacing=list(spacing),
            window=list(window),
            space=space,
            condition=export.portable(condition),
            vocabulary=vocabulary or {},
            framing=framing or {},
            sampler=sampler or sampler_of(scheduler) or "ddpm",
            sampling_steps=sampling_steps,
            step_placement=step_placement,
            autoguidance=autoguidance,
            times=times,
            min_snr=min_snr,
            patch=patch and list(patch),
            loss=export.portable(loss),
            intensity=export.portable(intensity),
            modality=str(modality),
            trained_on=trained_on,
            step=step,
            copies=copies,
            spec=spec,
            format_version=export.FORMAT_VERSION,
        )
        known = Vocabulary(**self.config["vocabulary"])
        # JSON does not keep the labels' order.
        known = replace(known, labels=dict(sorted(known.labels.items(), key=lambda item: item[1])))
        self.trained_scheduler = scheduler  # A replacement chooses only the sampler.
        self.scale = make_scale(intensity, self.geometry.window, self.geometry.modality)
        self.denoiser = Denoiser(
            space=make_space({**space, "autoencoder": autoencoder}),
            objective=Objective(scheduler, times, min_snr),
            conditioner=self.make_conditioner(
                condition, known, self.geometry.window, self.scale.normalise
            ),
            criterion=make_loss(loss),
            patch=patch,
            vector_length=unet.vector_length(),
            drop_probability=condition.get("drop_probability", 0.0),
            extra_channels=self.preprocessing.channels[1:],
            shape=None if unet.tiles_itself else self.geometry.shape,
        )

    @classmethod
    def make_conditioner(
        cls,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        window: Window = Conditioner.window,
        normalise: Normalise | None = None,
    ) -> Conditioner:
        return make_conditioner(settings, vocabulary, window)

    @property
    def geometry(self) -> Geometry:
        shape, spacing, window = (tuple(self.config[key]) for key in ("shape", "spacing", "window"))
        return Geometry(shape, spacing, window, Modality(self.config["modality"]))

    @property
    def preprocessing(self) -> Preprocessing:
        shape, window = self.geometry.shape, self.geometry.window
        return Preprocessing(shape, window, intensity=self.scale, **self.config["framing"])

    @property
    def reader(self) -> InputReader:
        return InputReader(self.denoiser.conditioner, self.preprocessing, self.geometry)

    @property
    def pipelines(self) -> list["VolumePipeline"]:
        """Every model that a sample passes through, in order. Only a cascade has several."""
        return [self]

    @property
    def denoises_scans(self) -> bool:
        """Whether its network needs only a cached case, so that its error can be measured."""
        return True

    @property
    def copies(self) -> bool:
        """Whether it was seen to copy its scans. All that it draws is then patient data."""
        return any(each.config["copies"] for each in self.pipelines)

    # Sampling. `__call__` is public. The verbs call its steps themselves.

    def __call__(
        self,
        indices: int | Sequence[int] | None = None,
        *,
        batch_size: int | None = None,
        seed: int | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        steps: int | None = None,
        num_inference_steps: int | None = None,
        sampler: str | None = None,
        mask: Image | None = None,
        category: str | None = None,
        scan: Image | None = None,
        region: Image | None = None,
        source: Image | None = None,
        inputs: Mapping[str, Any] | None = None,
        strength: float = 1.0,
        guidance: float | None = None,
        guidance_scale: float | None = None,
        autoguidance: float | None = None,
        deformation: float = 0.0,
        extend: Mapping[str, float] | None = None,
        latents: Tensor | None = None,
        on_step: OnProgress | None = None,
        callback_on_step_end: StepCallback | None = None,
    ) -> list[Sample]:
        """Generate one batch of volumes, on the grid of `scan`, `mask` or else the model.

        Images are files, nibabel images, or arrays on the model's grid.

        Args:
            indices, batch_size: Which samples to generate, or how many. By default, one.
            seed: Names the series, in which a sample depends on its index alone. By default, 0.
            generator: Gives the noise in place of `seed`: one for the batch, or one a sample.
            steps, num_inference_steps: By default, the number stored with the pipeline.
            sampler: By default, the one stored with the pipeline, or a replaced scheduler's.
            mask: The label map to follow, for a model trained with `condition=mask`. For any
                model, it is also the labels of `scan` or `source`, which the result keeps.
            category: The class, for a model trained with `condition=class`.
            scan: A scan to inpaint or to vary.
            region: A mask of what may change in `scan`.
            source: The image to translate or restore. The result covers all of it.
            inputs: Whatever else the model's condition reads, by name, as in `{"age": 60}`.
            strength: How far to move from `scan`: near 0 keeps it, and 1 starts from noise.
            guidance, guidance_scale: Classifier-free guidance; 1 is none.
            autoguidance: Guidance by the model's earlier self; 1 is none.
            deformation: Deform `mask` smoothly by about this many mm.
            extend: Continue `scan` beyond its sides by so many mm, as in `{"inferior": 24}`.
            latents: The noise to start from, as from `invert`, in place of the seed's.
            on_step: Called after each step.
            callback_on_step_end: Gets the pipeline, the step, its timestep and a dict of the noisy
                "latents" and the clean "estimate". Those that it returns take their place.
        """
        # 1. Check the arguments.
        count = arguments.either(indices=indices, batch_size=batch_size)
        indices = arguments.sample_indices(count, generator, latents)
        generators = []
        if generator is not None:
            generators = arguments.one_generator_each(generator, len(indices))
        arguments.either(seed=seed, generator=generator)
        settings = self.sampling_settings(
            seed=(seed or 0) if generator is None else "generator",
            steps=arguments.either(steps=steps, num_inference_steps=num_inference_steps),
            sampler=sampler,
            guidance=arguments.either(guidance=guidance, guidance_scale=guidance_scale),
            strength=strength,
            autoguidance=autoguidance,
            extends=bool(extend),
        )
        if not indices:
            return []

        # 2. Read the inputs, and put them on the model's grid.
        named = {MASK: mask, "class": category, SCAN: scan, REGION: region, SOURCE: source}
        given = {name: value for name, value in named.items() if value is not None}
        prompt = Prompt(given | dict(inputs or {}), deformation, extend or {})
        draws = indices
        if generators and deformation:  # They then decide the deformations too.
            draws = [
                int(torch.randint(2**62, (), generator=g, device=g.device)) for g in generators
            ]
        placed = [self.prepare(prompt, settings, draw) for draw in draws]
        for notice in placed[0].notices:
            warnings.warn(notice, stacklevel=2)
        if self.copies:
            warnings.warn("This model copies patients: its samples are patient data.", stacklevel=2)

        # 3. Denoise, and decode to HU or RU.
        if latents is not None:
            latents = self._latents(latents, shape=placed[0].shape)
            if len(latents) != len(indices):
                raise InputError(f"latents has {len(latents)} volumes. Ask for as many samples.")
        edit = None
        if callback_on_step_end is not None:
            edit = arguments.as_edit(partial(callback_on_step_end, self))
        samples = self.generate(
            settings,
            placed,
            indices,
            model=weights_digest(self.unet),
            on_step=on_step or no_progress,
            generators=generators,
            noise=latents,
            edit=edit,
        )

        # 4. Move each sample to the grid of its input.
        return [each.restore(sample) for each, sample in zip(placed, samples, strict=True)]

    sample = __call__

    def sampling_settings(
        self,
        seed: int | str,
        steps: int | None = None,
        sampler: str | None = None,
        guidance: float | None = None,
        strength: float = 1.0,
        autoguidance: float | None = None,
        extends: bool = False,
    ) -> SamplingSettings:
        """Return checked settings. Those that are None get the model's own."""
        config = self.config
        if extends:  # Fresh noise at each step lets the new part forget a start that does not fit.
            sampler = sampler or "ddpm"
        if autoguidance is None:
            autoguidance = 1.0 if self.guide is None else config["autoguidance"]
        steps = (
            config["sampling_steps"] if steps is None else arguments.whole_number("steps", steps)
        )
        settings = SamplingSettings(
            seed=seed,
            steps=1 if self.denoiser.objective.is_regression else steps,
            sampler=sampler or config["sampler"],
            placement=config["step_placement"],
            guidance=config["condition"].get("guidance", 1.0) if guidance is None else guidance,
            autoguidance=autoguidance,
            strength=strength,
        )
        settings.check(self.denoiser, self.trained_scheduler, self.guide is not None)
        return settings

    def step_count(self, settings: SamplingSettings, placed: PlacedInputs) -> int:
        """Return how many steps of denoising a sample with these inputs takes."""
        return len(settings.new_sampler(self.trained_scheduler).timesteps)

    def needs(self, prompt: Prompt) -> Sequence[str]:
        """Return the inputs that a prompt like this one must have."""
        return self.denoiser.conditioner.needs

    def steering(self, prompt: Prompt) -> tuple[Prompt, Tensors]:
        """Take out of a prompt the values that steer a sample, and that its condition lacks."""
        return prompt, {}

    def prepare(self, prompt: Prompt, settings: SamplingSettings, index: int) -> PlacedInputs:
        """Check that the model can follow a prompt, and place its inputs for one sample."""
        for kind in all_kinds():
            if flags := kind.flags.get("sample", {}).keys() & {f"--{n}" for n in prompt.options}:
                raise InputError(f"{min(flags)} needs {kind.title}. This is another kind.")
        denoiser, reader = self.denoiser, self.reader
        prompt, steered = self.steering(prompt)
        reader.require_crop_mask(prompt.inputs)
        given, needs = dict(prompt.inputs), self.needs(prompt)
        crops_to_mask = SCAN in given and reader.settings.crop_structures
        if MASK in given and MASK not in needs and (crops_to_mask or reader.keeps_labels(prompt)):
            given[OWN_MASK] = given.pop(MASK)
        followed = {name: value for name, value in given.items() if name != OWN_MASK}
        can_vary = not (denoiser.generates_labels or denoiser.extra_channels)
        if problem := replace(prompt, inputs=followed).mismatch(needs, settings.strength, can_vary):
            raise InputError(f"{problem}. The model was trained with {self._condition_in_words()}.")
        rng = numpy_generator(settings.seed, "deformation", index)
        read = reader.read(replace(prompt, inputs=given), rng)
        placed = with_other_inputs(self.lay_grid(read), read)
        return replace(placed, tensors=placed.tensors | steered)

    def lay_grid(self, given: GivenInputs) -> PlacedInputs:
        """Choose the grid that a sample is made on, and put the scan or the source on it."""
        if SOURCE in given.opened:
            return over_source(given)
        return in_scan(given) if given.opened else PlacedInputs.on_own_grid(self.geometry)

    def prepare_like(self, example: Batch, settings: SamplingSettings, index: int) -> PlacedInputs:
        """Take a sample's inputs from a real case, for previews and evaluation."""
        generator = torch_generator(settings.seed, "condition", index)
        conditioner = self.denoiser.conditioner
        drawn = conditioner.draw_for_sampling(example, [generator])
        kinds = list(map(conditioner.kind_of, conditioner.needs))
        images, masks = ([Origin()] * kinds.count(kind) for kind in (Kind.IMAGE, Kind.LABEL_MAP))
        return replace(PlacedInputs.on_own_grid(self.geometry, drawn), images=images, masks=masks)

    @torch.no_grad()
    def generate(
        self,
        settings: SamplingSettings,
        placed: Sequence[PlacedInputs],
        indices: Sequence[int],
        model: str | None = None,
        on_step: OnProgress = no_progress,
        generators: Sequence[torch.Generator] = (),
        noise: Tensor | None = None,
        edit: Edit | None = None,
    ) -> list[Sample]:
        """Return one sample for each of `placed`, still on its grid. `model` is for its origin."""
        denoiser, device, shape = self.denoiser, self.unet.device, placed[0].shape
        inputs = {n: t.to(device) for n, t in collate([each.tensors for each in placed]).items()}
        sampler = settings.new_sampler(self.trained_scheduler)

        # Start from noise. The generators are the CPU's, so a seed means the same on any device.
        generators = generators or [torch_generator(settings.seed, "sample", at) for at in indices]
        x_t = self.starting_noise(shape, inputs, generators) if noise is None else noise
        x_t = x_t.to(device)
        if settings.strength < 1:  # Or from the scan with some noise: SDEdit (Meng et al., 2021).
            x_0 = denoiser.conditioning(inputs).residual.of(denoiser.space.encode(inputs[SCAN]))
            x_t = denoiser.objective.process(sampler.timesteps[0], device).add_noise(x_0, x_t)

        with self._guided(settings) as network:
            edits = []
            if EXTENDED in inputs and REGION not in denoiser.conditioner.needs:
                edits.append(continuing(network, inputs))  # The model never learnt to inpaint.
            if edit is not None:
                edits.append(edit)
            clean = reverse_process(network, sampler, x_t, inputs, generators, on_step, edits)

        # The weights may have brought a patient in, and so may a caller's own noise or callback.
        unknown = [Origin()] if self.copies or noise is not None or edit is not None else []
        note = f"from {self.config['trained_on']}, {settings.sampler}/{settings.steps}"
        affine, samples = centred_affine(shape, self.geometry.spacing), []
        decoded = self._decode_samples(clean, inputs, shape)
        for (voxels, labels), given, index in zip(decoded, placed, indices, strict=True):
            origin = Origin.generated([*given.images, *unknown], given.masks, model)
            mark = origin.as_sample(settings.seed, index, note).mark
            samples.append(Sample(voxels, affine, labels, mark))
        return samples

    def starting_noise(
        self, shape: Shape, inputs: Tensors, generators: Sequence[torch.Generator]
    ) -> Tensor:
        return draw_noise(self.denoiser.latent_shape(shape), generators)

    def _decode_samples(
        self, clean: Tensor, inputs: Tensors, shape: Shape
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """Return each volume's voxels in HU or RU, and its labels if the model gives any."""
        denoiser, conditioner = self.denoiser, self.denoiser.conditioner
        decoded = denoiser.decode(clean, shape)
        scan = conditioner.finish(decoded[:, :1], inputs)
        volumes = []
        for volume in torch.cat([scan, decoded[:, 1:]], dim=1).float().cpu().numpy():
            channels = zip(self.preprocessing.scales, volume[:, None], strict=True)
            volumes.append(np.concatenate([scale.denormalise(each) for scale, each in channels]))
        if not conditioner.gives_labels:
            return [(volume, None) for volume in volumes]
        indices = conditioner.label_map(denoiser.split(clean)[1], inputs, denoiser.space, shape)
        values = np.array(list(conditioner.vocabulary.labels.values()), np.uint16)
        return list(zip(volumes, values[indices.cpu().numpy()], strict=True))

    @contextmanager
    def _guided(self, settings: SamplingSettings) -> Iterator[GuidedNetwork]:
        used_guide = None if settings.autoguidance == 1 else self.guide
        with _in_eval_mode(self.unet) as network, _in_eval_mode(used_guide) as guide:
            weight = settings.autoguidance
            yield GuidedNetwork(self.denoiser, network, settings.guidance, guide, weight)

    def _condition_in_words(self) -> str:
        known, condition = self.denoiser.conditioner.vocabulary, self.config["condition"]
        name = condition.get(TARGET) or f"condition={condition['name']}"
        listed = show_labels(known.labels) or ", ".join(known.classes)
        return f"{name}: {listed}" if listed else name

    def preview(self, seed: int, steps: int, index: int, example: Batch) -> Sample:
        settings = self.sampling_settings(seed, steps)
        return self.generate(settings, [self.prepare_like(example, settings, index)], [index])[0]

    # The model as a prior. Latents are volumes in the model's own space.

    def encode(self, scans: Image | Sequence[Image], mask: Image | None = None) -> Tensor:
        """Return the latents of one scan or of several: (batch, channel, depth, height, width).

        A file or an image is framed as in training. An array or a sample on the model's grid is
        taken as it is, in HU or RU. `mask` is for a model that crops to one or generates one.
        """
        is_batch = isinstance(scans, list | tuple) or getattr(scans, "ndim", 0) == 5
        listed: Any = scans if is_batch else [scans]
        if not len(listed):
            raise InputError("There is no scan to encode. Give at least one.")
        batches = (example_of(self.reader, self.denoiser, scan, mask) for scan in listed)
        return torch.cat([self.denoiser.clean(batch.to(self.device)) for batch in batches])

    def decode(self, latents: Tensor) -> Tensor:
        """Return voxels in HU or RU on the model's grid, through which gradients can flow."""
        voxels = self.denoiser.decode(self._latents(latents), self.geometry.shape)
        channels = zip(self.preprocessing.scales, voxels.split(1, dim=1), strict=True)
        return torch.cat([denormalise_tensor(scale, each) for scale, each in channels], dim=1)

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: int | Tensor) -> Tensor:
        """Return x_t for clean latents, at one timestep or at one for each volume."""
        latents, noise = self._latents(latents), self._latents(noise, "noise")
        if len(noise) not in (1, len(latents)) and len(latents) != 1:
            raise InputError(
                f"noise has {len(noise)} volumes and latents has {len(latents)}. Give one for each."
            )
        process = self.denoiser.objective.process(self._timesteps(timesteps, latents), self.device)
        return process.add_noise(latents, noise)

    def denoise(
        self, latents: Tensor, timesteps: int | Tensor, inputs: Mapping[str, Any] | None = None
    ) -> Tensor:
        """Return the network's estimate of the clean latents, with gradients, for any target.

        `inputs` are what the model's condition reads, as in `{"mask": path}`.
        """
        latents = self._latents(latents)
        timesteps = self._timesteps(timesteps, latents)
        conditioning = self.denoiser.conditioning(self._repeated(inputs, len(latents)))
        return self.denoiser.denoise(self.unet, latents, timesteps, conditioning)

    @torch.no_grad()
    def invert(
        self, latents: Tensor, steps: int | None = None, inputs: Mapping[str, Any] | None = None
    ) -> Tensor:
        """Return the noise from which `sampler="ddim"`, in as many steps, gives these latents."""
        latents = self._latents(latents)
        if latents.abs().max() > _LARGEST_LATENT:
            raise InputError("These values are too large for latents. Pass them through encode.")
        conditioning = self.denoiser.conditioning(self._repeated(inputs, len(latents)))
        settings = self.sampling_settings(0, steps, "ddim")
        sampler = settings.new_sampler(self.trained_scheduler)
        with self._guided(settings) as network:
            return invert(network, sampler, latents, conditioning)

    def require_prior(self) -> None:
        if not self.denoiser.conditioner.generates_whole_scans:
            raise InputError(
                "This model completes or translates a given image, so it does not know what a scan "
                "looks like on its own. Use one that was trained with another condition, or none."
            )

    def _latents(self, value: object, name: str = "latents", shape: Shape | None = None) -> Tensor:
        wanted = self.denoiser.latent_shape(shape or self.geometry.shape)
        return arguments.checked_latents(value, wanted, name).to(self.device, torch.float32)

    def _timesteps(self, timesteps: int | Tensor, latents: Tensor) -> Tensor:
        self.require_prior()
        return arguments.checked_timesteps(timesteps, len(latents), len(self.trained_scheduler))

    def _repeated(self, inputs: Mapping[str, Any] | None, count: int) -> Tensors:
        """Place one set of inputs, and repeat it for `count` volumes."""
        self.require_prior()
        given = self.prepare(Prompt(inputs or {}), self.sampling_settings(0, 1), 0).tensors
        return {n: each.to(self.device).repeat_interleave(count, 0) for n, each in given.items()}

    # Training in a loop of your own.

    def loss(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        levels: Tensor | None = None,
        network: nn.Module | None = None,
    ) -> Tensor:
        """Return one loss for each volume.

        `levels` are quantiles of the timesteps, and are random by default. `network` stands in for
        `unet`, as a DDP wrapper does.
        """
        generators = arguments.one_generator_each(generators, len(batch.voxels))
        noised = self.denoiser.add_noise(batch, generators, levels, self.unet.training)
        prediction = self.denoiser.predict(network or self.unet, noised)
        return torch.stack(list(self.denoiser.loss(prediction, noised).values())).sum(0)

    # Saving and loading.

    def note_step(self, step: int, copies: bool) -> None:
        self.register_to_config(step=step, copies=copies)

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "trained_scheduler" in vars(self)
        if name == "scheduler" and is_built and value is not self.scheduler:
            require_same_process(value, self.trained_scheduler)
            self.register_to_config(sampler=sampler_of(value))
        super().__setattr__(name, value)

    def save_pretrained(self, save_directory: File, *positional: Any, **options: Any) -> None:
        """Save it as diffusers does, with each part's real class and the files of a user's own."""
        denoiser = self.denoiser
        names = export.class_names(self.unet, self.guide is not None, self.autoencoder)
        self.register_to_config(**names, channels=asdict(denoiser.channels()))
        parts = (self.unet, denoiser.criterion, denoiser.conditioner, self.scale)
        export.copy_code(Path(save_directory), parts)
        saved = copy.copy(self)  # DPM-Solver alters a schedule that ends in pure noise.
        DiffusionPipeline.__setattr__(saved, "scheduler", self.trained_scheduler)
        if self.guide is None:  # The export states the weight that it will sample with.
            saved.register_to_config(autoguidance=1.0)
        DiffusionPipeline.save_pretrained(saved, save_directory, *positional, **options)

    def remove_patient_data(self) -> None:
        """Before it is handed over, replace whatever it holds of a patient besides its weights."""

    def card_lines(self) -> list[str]:
        """Return what a model card must say of this kind of model."""
        return []

    @property
    def inserted_label(self) -> str | None:
        """The one structure that it draws, if it inserts that into real scans."""
        return None

    def transferred_labels(self, scan: Volume) -> np.ndarray | None:
        """Label a RAS scan in HU or RU by registration alone, if this kind of model can."""
        return None

    def load_parts(self, folder: Path, trust_remote_code: bool, options: dict[str, Any]) -> None:
        """Load what diffusers does not know of, such as a cascade's coarser model."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: File, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Load a run folder, the `model` folder inside one, or a model on the Hugging Face hub.

        Classes from outside unet3d are loaded only with `trust_remote_code`, since that runs them.
        """
        scheduler = options.pop("scheduler", None)
        name = pretrained_model_name_or_path
        folder, kind, options = export.prepare_loading(name, cls, trust_remote_code, options)
        pipeline = super(VolumePipeline, kind).from_pretrained(folder, **options)
        pipeline.load_parts(folder, trust_remote_code, export.network_options(options))
        for part in filter(None, (pipeline.unet, pipeline.guide, pipeline.autoencoder)):
            # Mapped weights are aligned as their file is, and some CPUs then round differently.
            for weight in part.parameters():
                weight.data = weight.data.clone()
        if scheduler is not None:
            pipeline.scheduler = scheduler
            pipeline.register_to_config(sampler=options.get("sampler") or sampler_of(scheduler))
        return pipeline
