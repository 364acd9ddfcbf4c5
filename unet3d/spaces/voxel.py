"""Diffusion on the voxels themselves."""

from dataclasses import dataclass

from torch import Tensor

from unet3d.structs import Shape


@dataclass(frozen=True)
class VoxelSpace:
    channels = 1
    factors = (1, 1, 1)
    channels_per_plane = 1

    def encode(self, voxels: Tensor) -> Tensor:
        return voxels

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        return encoded

    def clip(self, encoded: Tensor) -> Tensor:
        return encoded.clamp(-1, 1)

    fold, unfold = encode, decode
