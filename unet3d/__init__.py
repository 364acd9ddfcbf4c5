"""Train 3D diffusion models on CT, MR and PET, and sample volumes from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unet3d.data.intensity import AirMarginScale, IntensityScale, StretchedScale
    from unet3d.data.sample import Sample
    from unet3d.data.writers.base import Writer
    from unet3d.data.writers.dicom import DicomWriter
    from unet3d.data.writers.nifti import NiftiWriter
    from unet3d.data.writers.nnunet import NnunetWriter
    from unet3d.diffusion.conditions.base import Conditioner, Conditioning
    from unet3d.diffusion.loss import Loss, NoisedBatch, SquaredError
    from unet3d.diffusion.residual import Residual
    from unet3d.diffusion.spaces.base import Space
    from unet3d.kinds.atlas.pipeline import AtlasPipeline
    from unet3d.kinds.cascade.pipeline import CascadePipeline
    from unet3d.kinds.lesions.pipeline import LesionPipeline
    from unet3d.kinds.lesions.transform import RandInsertLesiond
    from unet3d.kinds.translation.condition import ByImage
    from unet3d.kinds.translation.restoration import NoisyScan, ThickSlices
    from unet3d.models.network import Network, NetworkOutput
    from unet3d.models.stage import StageNetwork
    from unet3d.models.unet import UNet3DModel
    from unet3d.origin import Origin
    from unet3d.pipeline import VolumePipeline
    from unet3d.pipeline.inputs.steps import NoRoomError
    from unet3d.runtime.errors import InputError
    from unet3d.structs import Batch, Channels, Geometry, Kind, Vocabulary, Volume

__version__ = "0.3.0"

# The public names, by the module that holds each. docs/python.md describes them.
_PUBLIC = {
    "pipeline": ["VolumePipeline"],
    "kinds.atlas.pipeline": ["AtlasPipeline"],
    "kinds.cascade.pipeline": ["CascadePipeline"],
    "kinds.lesions.pipeline": ["LesionPipeline"],
    "pipeline.inputs.steps": ["NoRoomError"],
    "kinds.lesions.transform": ["RandInsertLesiond"],
    "models.stage": ["StageNetwork"],
    "models.unet": ["UNet3DModel"],
    "models.network": ["Network", "NetworkOutput"],
    "diffusion.loss": ["Loss", "NoisedBatch", "SquaredError"],
    "diffusion.conditions.base": ["Conditioner", "Conditioning"],
    "kinds.translation.condition": ["ByImage"],
    "kinds.translation.restoration": ["NoisyScan", "ThickSlices"],
    "diffusion.residual": ["Residual"],
    "origin": ["Origin"],
    "diffusion.spaces.base": ["Space"],
    "data.intensity": ["AirMarginScale", "IntensityScale", "StretchedScale"],
    "data.sample": ["Sample"],
    "data.writers.base": ["Writer"],
    "data.writers.dicom": ["DicomWriter"],
    "data.writers.nifti": ["NiftiWriter"],
    "data.writers.nnunet": ["NnunetWriter"],
    "structs": ["Batch", "Channels", "Geometry", "Kind", "Vocabulary", "Volume"],
    "runtime.errors": ["InputError"],
}
_HOMES = {name: f"unet3d.{module}" for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)
# diffusers looks for these in the library that model_index.json names.
_HOMES |= dict.fromkeys(("Autoencoder3D", "MonaiAutoencoder"), "unet3d.models.autoencoder")
_HOMES["ModelMixin"] = "diffusers"


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and the watchdog process start without torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'unet3d' has no attribute {name!r}")
