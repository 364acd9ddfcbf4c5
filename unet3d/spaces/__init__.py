"""The spaces that diffusion can run in."""

from typing import Protocol

from torch import Tensor

from unet3d.spaces.voxel import VoxelSpace
from unet3d.structs import Shape


class Space(Protocol):
    channels: int
    # The bound on an encoded value, to which samplers clip their estimates, if there is one.
    limit: float | None

    def encoded_shape(self, shape: Shape) -> Shape: ...

    def encode(self, voxels: Tensor) -> Tensor: ...

    def decode(self, encoded: Tensor, shape: Shape) -> Tensor: ...


SPACES: dict[str, type[Space]] = {"voxel": VoxelSpace}
