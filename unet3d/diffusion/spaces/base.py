"""What diffusion runs on. The base class is the voxels themselves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unet3d.structs import Batch, Shape


class Space:
    """Scans are encoded into a space. Masks, which lie on the same voxels, are folded into it."""

    channels = 1
    factors: Sequence[int] = (1, 1, 1)  # How many voxels one position spans, along each axis.
    channels_per_mask = 1
    is_linear = True  # Whether a sum of volumes is encoded as the sum of their encodings.
    autoencoder: Any = None  # The frozen network behind a space that loses detail.

    def encode(self, voxels: Tensor) -> Tensor:
        return voxels

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        return encoded

    def fold(self, masks: Tensor) -> Tensor:
        return self.encode(masks)

    def unfold(self, folded: Tensor, shape: Shape) -> Tensor:
        return self.decode(folded, shape)

    def clip(self, encoded: Tensor) -> Tensor:
        """Bring an estimate back among the values that stand for voxels in [-1, 1]."""
        return encoded.clamp(-1, 1)

    def to(self, device: torch.device) -> Self:
        if self.autoencoder is not None:
            self.autoencoder.to(device)
        return self

    def dtypes(self) -> list[torch.dtype]:
        """Return the dtypes that its autoencoder runs in, whatever the job's precision is."""
        return [] if self.autoencoder is None else [self.autoencoder.dtype]

    def encoded_names(self, name: str) -> list[str]:
        """Name the channels that `encode` makes of one scan."""
        return [f"{name}/{channel}" for channel in range(self.channels)]

    def folded_names(self, names: Iterable[str]) -> list[str]:
        """Name the channels that `fold` makes of these masks."""
        names = list(names)
        return [f"{name}/{part}" for part in range(self.channels_per_mask) for name in names]

    # A space that is costly to encode into overrides the rest, and so gets a cache.

    def working_bytes(self, shape: Sequence[int], peak_of: Callable[..., int]) -> int:
        """Return the memory that encoding and decoding need, for the planner."""
        return 0

    def cache_key(self) -> str | None:
        return None

    def precompute(self, voxels: Tensor) -> Tensor:
        return voxels

    def fit(self, precomputed: Iterable[np.ndarray]) -> dict[str, Any]:
        """Return the settings, such as the latents' mean, that it learns from the cohort."""
        return {}

    def encode_batch(self, batch: Batch) -> Tensor:
        return self.encode(batch.voxels)

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """Return a copy that uses the settings which `fit` returned."""
        return self
