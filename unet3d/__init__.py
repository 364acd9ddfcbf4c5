"""Train 3D diffusion models on CT and sample volumes in Hounsfield units."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unet3d.models.unet import UNet3DModel
    from unet3d.pipeline import VolumePipeline

__all__ = ["UNet3DModel", "VolumePipeline"]
__version__ = "0.1.0"

_HOMES = {
    "UNet3DModel": "unet3d.models.unet",
    "VolumePipeline": "unet3d.pipeline",
    # diffusers looks for these in the library that model_index.json names.
    "Autoencoder3D": "unet3d.models.autoencoder",
    "MonaiAutoencoder": "unet3d.models.autoencoder",
    "ModelMixin": "diffusers",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and the watchdog process start without torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'unet3d' has no attribute {name!r}")
