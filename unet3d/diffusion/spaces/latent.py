"""Diffusion on a frozen autoencoder's latents."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from unet3d.diffusion.spaces.base import Space
from unet3d.diffusion.spaces.padding import crop, pad_to_multiple
from unet3d.diffusion.spaces.tiles import Tiled
from unet3d.runtime.devices import send
from unet3d.runtime.digests import weights_digest
from unet3d.structs import Batch, Shape, encoded_shape

_CELL = (1, 1, 1)


@dataclass(frozen=True)
class LatentSpace(Space):
    """Latents are standardised by each channel's `mean` and `deviation` over the training set.

    The autoencoder runs in fp32: in bf16 or TF32 its output would move in steps of an HU or more.
    """

    autoencoder: Any
    tile: int = 32
    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)
    is_linear = False

    @property
    def channels(self) -> int:  # type: ignore[override]
        return self.autoencoder.channels

    @property
    def factors(self) -> Sequence[int]:  # type: ignore[override]
        return self.autoencoder.compression

    def _run(self, tiled: Tiled, values: Tensor) -> Tensor:
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        gradients = torch.set_grad_enabled(torch.is_grad_enabled() and values.requires_grad)
        with torch.autocast(values.device.type, enabled=False), exact, gradients:
            size = self.tile if self.autoencoder.is_local else sys.maxsize
            depth = 4 if self.autoencoder.width_first else 2
            turned = values.to(self.autoencoder.dtype).transpose(2, depth)
            return tiled(turned, size).transpose(2, depth).float()

    def largest_tile(self, cells: Sequence[int]) -> list[int]:
        """Return the size of the largest tile with its margin, in latent positions."""
        model = self.autoencoder
        if not model.is_local:
            return list(cells)
        probe = torch.zeros(1, self.channels, 1, 1, 1, device=model.device)
        margin, _ = Tiled(model, model.decode, _CELL, self.factors).trace(probe)
        return [min(count, self.tile + 2 * margin) for count in cells]

    def working_bytes(self, shape: Sequence[int], peak_of: Callable[..., int]) -> int:
        """Count the autoencoder's weights, and its pass over the largest tile."""
        model, cells = self.autoencoder, self.largest_tile(encoded_shape(shape, self.factors))
        with FakeTensorMode():
            fake = type(model)(**{k: v for k, v in model.config.items() if not k.startswith("_")})
            latents = torch.empty(1, self.channels, *cells)
            peak = peak_of(lambda: fake.encode(fake.decode(latents)), list(fake.parameters()))
        return peak + sum(weight.nbytes for weight in model.parameters())

    def _scales(self, like: Tensor) -> list[Tensor]:
        scales = (torch.tensor(values, dtype=like.dtype) for values in (self.mean, self.deviation))
        return [send(scale, like.device).view(-1, 1, 1, 1) for scale in scales]

    def cache_key(self) -> str:
        return f"v1-{weights_digest(self.autoencoder)[:16]}"

    def precompute(self, voxels: Tensor) -> Tensor:
        """Return the latents before they are standardised."""
        model = self.autoencoder
        padded = pad_to_multiple(voxels, self.factors)
        return self._run(Tiled(model, model.encode, self.factors, _CELL), padded)

    def fit(self, precomputed: Iterable[np.ndarray]) -> dict[str, Any]:
        moments = []
        for latents in precomputed:
            values = latents.reshape(self.channels, -1).astype(float)
            moments.append([values.mean(axis=1), np.square(values).mean(axis=1)])
        mean, square = np.mean(moments, axis=0)
        deviation = np.sqrt(np.maximum(square - mean**2, 1e-8))
        return {"mean": mean.tolist(), "deviation": deviation.tolist()}

    def with_settings(self, settings: dict[str, Any]) -> Self:
        return replace(self, mean=settings["mean"], deviation=settings["deviation"])

    def _scaled(self, unscaled: Tensor) -> Tensor:
        mean, deviation = self._scales(unscaled)
        return (unscaled - mean) / deviation

    def encode(self, voxels: Tensor) -> Tensor:
        return self._scaled(self.precompute(voxels))

    def encode_batch(self, batch: Batch) -> Tensor:
        cached = batch.precomputed
        return self.encode(batch.voxels) if cached is None else self._scaled(cached)

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        model, (mean, deviation) = self.autoencoder, self._scales(encoded)
        tiled = Tiled(model, model.decode, _CELL, self.factors)
        return crop(self._run(tiled, encoded * deviation + mean), shape)

    def fold(self, masks: Tensor) -> Tensor:
        """Return the share of each latent position's voxels that each mask fills."""
        return F.avg_pool3d(pad_to_multiple(masks, self.factors), list(self.factors))

    def unfold(self, folded: Tensor, shape: Shape) -> Tensor:
        return crop(
            F.interpolate(folded, scale_factor=list(map(float, self.factors)), mode="trilinear"),
            shape,
        )

    def clip(self, encoded: Tensor) -> Tensor:
        return encoded
