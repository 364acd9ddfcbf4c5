"""Diffusion on the voxels themselves."""

from torch import Tensor

from unet3d.structs import Shape


class VoxelSpace:
    channels = 1
    limit: float | None = 1.0

    def encoded_shape(self, shape: Shape) -> Shape:
        return shape

    def encode(self, voxels: Tensor) -> Tensor:
        return voxels

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor:
        return encoded
