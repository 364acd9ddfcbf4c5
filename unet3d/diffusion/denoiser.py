"""The diffusion model around a network: add noise, predict, score, and estimate the clean volume.

The notation is that of docs/method.md. The clean volume is the scan in the run's space, with any
channels that are generated beside it. x_0 is what gets noised: the clean volume itself or, if the
condition has a first guess, its residual. x_t is x_0 with the noise of timestep t.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unet3d.diffusion.conditions.base import Conditioner, Conditioning
from unet3d.diffusion.loss import Loss, NoisedBatch, SquaredError
from unet3d.diffusion.noise import draw_noise, draw_uniform
from unet3d.diffusion.patches import POSITIONS, positions, sliding_window
from unet3d.diffusion.process import Objective
from unet3d.diffusion.spaces.base import Space
from unet3d.runtime.devices import send
from unet3d.runtime.errors import InputError
from unet3d.structs import (
    AFFINE,
    AUGMENTATION,
    VALID,
    Batch,
    Channels,
    Shape,
    Tensors,
    encoded_shape,
)

NetworkCall = Callable[..., Any]  # A `Network`, or a wrapper of one such as DDP's.


def network_channels(
    space: Space,
    condition: Channels,
    on_patches: bool,
    augmentation_labels: bool,
    affine_labels: bool = False,
    extra_channels: Sequence[str] = (),
) -> Channels:
    """Name all the network's channels, in the order in which `Denoiser` joins them."""
    if not isinstance(condition, Channels):
        raise InputError("condition._target_: channel_names must return a unet3d.Channels.")
    generated = space.encoded_names("volume")
    for name in extra_channels:
        generated += space.encoded_names(f"channel {name}")
    vector: list[str] = []
    if augmentation_labels or condition.vector:
        vector += AUGMENTATION
        if affine_labels:
            vector += AFFINE
    return Channels(
        generated=[*generated, *condition.generated],
        spatial=[*POSITIONS, *condition.spatial] if on_patches else list(condition.spatial),
        vector=[*vector, *condition.vector],
        predicted=condition.predicted,
    )


def prediction_in(output: Any, shape: Sequence[int]) -> Tensor:
    """Take the tensor out of a network's output. One of another shape would broadcast silently."""
    found = getattr(getattr(output, "sample", None), "shape", type(output).__name__)
    if found != tuple(shape):
        raise InputError(
            "model._target_: forward must return unet3d.NetworkOutput(tensor), with out_channels "
            f"and the input's grid: {tuple(shape)}. It gave {found}."
        )
    return output.sample.float()


@dataclass(frozen=True)
class Denoiser:
    """Everything but the network itself, which each call takes as an argument."""

    space: Space
    objective: Objective
    conditioner: Conditioner
    criterion: Loss = field(default_factory=SquaredError)
    patch: Sequence[int] | None = None  # The size of the training patches, in voxels.
    vector_length: int = 0  # Of the network's vector input.
    drop_probability: float = 0.0  # How often training hides the condition.
    extra_channels: Sequence[str] = ()  # The images that are generated with the scan, such as PET.
    shape: Sequence[int] | None = None  # The training volumes' size, in voxels.

    # Training calls these three in turn.

    def add_noise(
        self,
        batch: Batch,
        generators: Sequence[torch.Generator],
        quantiles: Tensor | None = None,
        training: bool = True,
    ) -> NoisedBatch:
        """Make all of a step's random draws. `quantiles` in [0, 1) choose the timesteps."""
        clean = self.clean(batch)
        if quantiles is None:
            quantiles = draw_uniform(generators)
        timesteps = self.objective.timesteps(send(quantiles, clean.device))
        noise = draw_noise(clean.shape[1:], generators).to(clean.device)
        inputs = self.conditioner.draw(batch, generators)
        conditioning = self.conditioning(inputs)
        if training and self.conditioner.needs:  # So that guidance has an unconditional model.
            kept = draw_uniform(generators).to(clean.device) >= self.drop_probability
            conditioning = conditioning.keeping(kept)

        x_0 = conditioning.residual.of(clean)
        process = self.objective.process(timesteps, clean.device)
        return NoisedBatch(
            clean=x_0,
            noisy=process.add_noise(x_0, noise),
            target=process.target(x_0, noise),
            timesteps=timesteps,
            process=process,
            conditioning=conditioning,
            volume_channels=self.volume_channels,
            inputs=inputs,
            valid=self._valid_positions(inputs),
        )

    def predict(self, network: NetworkCall, noised: NoisedBatch) -> Tensor:
        return self.call(network, noised.noisy, noised.timesteps, noised.conditioning)

    def loss(self, prediction: Tensor, noised: NoisedBatch) -> dict[str, Tensor]:
        """Return the loss's named terms, each of the shape (batch,) and weighted by timestep."""
        prediction, auxiliary = prediction.tensor_split([noised.noisy.shape[1]], dim=1)
        if noised.valid is not None:  # Any criterion then finds no error outside these positions.
            prediction = torch.where(noised.valid, prediction, noised.target)
        terms = self.criterion(prediction, noised)
        weights = self.objective.weights(noised.process)
        values = terms.values() if isinstance(terms, dict) else []
        if {getattr(term, "shape", None) for term in values} != {weights.shape}:
            raise InputError(
                f"loss._target_: {type(self.criterion).__name__} must return a dict of terms, each "
                'with one value for each volume, as in {"error": error.flatten(1).mean(1)}.'
            )
        terms = {name: term * weights for name, term in terms.items()}
        if self.auxiliary_channels:
            # Under much noise there is little to segment, so those errors count less.
            signal = noised.process.alpha.flatten() ** 2
            for name, term in self.conditioner.loss(auxiliary, noised.inputs, self.space).items():
                terms[name] = term * signal
        return terms

    def _valid_positions(self, inputs: Tensors) -> Tensor | None:
        """Return the positions all of whose voxels count in the loss, or None if all do."""
        if VALID not in inputs:
            return None
        least = -F.max_pool3d(-inputs[VALID], list(self.space.factors), ceil_mode=True)
        return least > 0.5

    # Sampling, evaluation and anomaly maps all estimate the clean volume through these.

    def estimate(
        self, prediction: Tensor, x_t: Tensor, timestep: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Return the clean volume that a prediction stands for, within the possible values."""
        process = self.objective.process(timestep, x_t.device)
        x_0 = process.clean_estimate(prediction[:, : x_t.shape[1]], x_t)
        return self.clipped(conditioning.residual.added(x_0))

    def denoise(
        self, network: NetworkCall, x_t: Tensor, timestep: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Run the network once, and return its estimate of the clean volume."""
        prediction = self.call(network, x_t, timestep, conditioning)
        return self.estimate(prediction, x_t, timestep, conditioning)

    def clipped(self, clean: Tensor) -> Tensor:
        images, labels = self.split(clean)
        parts = [*images.split(self.space.channels, dim=1), labels]
        return torch.cat([self.space.clip(part) for part in parts if part.numel()], dim=1)

    # Between voxels and the run's space.

    def clean(self, batch: Batch) -> Tensor:
        """Encode a batch as clean volumes: the scan, its extra channels, and generated labels."""
        extra = [self.space.encode(batch.images[name]) for name in self.extra_channels]
        generated = self.conditioner.generated(batch.inputs, self.space)
        return torch.cat([self.space.encode_batch(batch), *extra, *generated], dim=1)

    def decode(self, clean: Tensor, shape: Shape) -> Tensor:
        """Return the voxels of the scan and of each extra channel, in [-1, 1]."""
        images = self.split(clean)[0].split(self.space.channels, dim=1)
        return torch.cat([self.space.decode(image, shape) for image in images], dim=1)

    def split(self, channels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images' channels, and those of the labels that come with them."""
        return channels[:, : self.volume_channels], channels[:, self.volume_channels :]

    # The network's channels.

    def channels(self) -> Channels:
        condition = self.conditioner.channel_names(self.space)
        # The network's size is the only record of which augmentation labels it takes.
        length_with_affine = len(AUGMENTATION) + len(AFFINE) + len(condition.vector)
        return network_channels(
            self.space,
            condition,
            on_patches=bool(self.patch),
            augmentation_labels=self.vector_length > 0,
            affine_labels=self.vector_length == length_with_affine,
            extra_channels=self.extra_channels,
        )

    @property
    def volume_channels(self) -> int:
        """How many channels of x_t belong to the scan and its extra channels."""
        return self.space.channels * (1 + len(self.extra_channels))

    @cached_property
    def auxiliary_channels(self) -> int:
        """How many channels the network outputs besides its prediction, as for a label head."""
        return len(self.channels().predicted)

    @property
    def generates_labels(self) -> bool:
        """Whether x_t has channels besides the images', as it has with `condition=joint`."""
        return len(self.channels().generated) > self.volume_channels

    def latent_shape(self, shape: Shape) -> tuple[int, ...]:
        """The shape of x_t, as (channel, depth, height, width), for a volume of this size."""
        return len(self.channels().generated), *encoded_shape(shape, self.space.factors)

    # Calling the network.

    def conditioning(self, inputs: Tensors) -> Conditioning:
        """Encode the condition's inputs for the network, with its first guess if it has one."""
        try:
            encoded = self.conditioner.encode(inputs, self.space)
            residual = self.conditioner.residual(inputs, self.space)
        except KeyError as error:
            if error.args[0] in inputs:
                raise
            raise InputError(
                f"condition._target_: {type(self.conditioner).__name__} looks up {error}, and its "
                f"inputs are {sorted(inputs)}. List a manifest's column in `reads`, and an input "
                "that `draw` makes in `needs`."
            ) from None
        names = self.conditioner.channel_names(self.space)
        parts = (encoded.spatial, encoded.vector) if isinstance(encoded, Conditioning) else ()
        found = [(0,) if part is None else tuple(part.shape[1:2]) for part in parts]
        if found != [(len(names.spatial),), (len(names.vector),)]:
            raise InputError(
                f"condition._target_: {type(self.conditioner).__name__}.encode must return a "
                "Conditioning of (batch, channel, ...) tensors, with a channel for each of its "
                f"channel_names: {len(names.spatial)} spatial, {len(names.vector)} in the vector."
            )
        return replace(
            encoded,
            augmentation=inputs.get("augmentation"),
            box=inputs.get("box"),
            residual=residual,
        )

    def call(
        self, network: NetworkCall, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Return the network's prediction for x_t, followed by any auxiliary channels."""
        parts = [x_t * self.objective.process(timesteps, x_t.device).input_scale]
        if self.patch is not None:
            parts.append(positions(conditioning.box, x_t))
        if conditioning.spatial is not None:
            parts.append(conditioning.spatial)
        vector = conditioning.whole_vector(x_t, self.vector_length)
        timesteps = timesteps.to(x_t.device).reshape(-1).expand(len(x_t))
        out_channels = x_t.shape[1] + self.auxiliary_channels

        def predict(index: Any) -> Tensor:
            sample = torch.cat([part[index] for part in parts], dim=1)
            shape = (len(sample), out_channels, *sample.shape[2:])
            return prediction_in(network(sample, timesteps, vector), shape)

        grid, trained_size = x_t.shape[2:], self.patch or self.shape
        window = encoded_shape(trained_size, self.space.factors) if trained_size else grid
        is_training_patch = conditioning.box is not None
        is_larger = any(size > side for size, side in zip(grid, window, strict=True))
        if is_training_patch or not (self.patch or is_larger):
            return predict(...)
        # One pass over the whole volume would change what GroupNorm and the padding show.
        return sliding_window(predict, x_t, list(map(min, window, grid)), out_channels)
