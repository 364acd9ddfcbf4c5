"""Pretrained feature extractors, for the Fréchet distance, KID, precision and the like."""

import hashlib
import pickle
import re
from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from unet3d.evaluation.metrics.descriptors import Descriptors, ct_like
from unet3d.evaluation.metrics.hub import fetch
from unet3d.evaluation.scans import evenly, shrunk
from unet3d.runtime.devices import autocast, cpu_has_bf16
from unet3d.runtime.errors import InputError
from unet3d.structs import Geometry

DEFAULT_NETWORK = "facebook/dinov2-small"
_PLANES = ("axial", "coronal", "sagittal")
_SLICES, _SIDE = 8, 224
# Everything, soft tissue and bone: one input channel each.
_WINDOWS = torch.tensor([[-1000.0, 1000.0], [-160.0, 240.0], [-300.0, 700.0]])
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_LARGEST_VOLUME = (128, 256, 256)
_VIT_SIZES = {384: "S", 768: "B", 1024: "L", 1536: "g"}  # By the width of the features.
_DILATIONS = {"layer3": 2, "layer4": 4}
# RadImageNet's release holds torchvision's ResNet as a numbered sequence.
_NUMBERED = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# What a damaged file, or a file of something else, raises.
_UNREADABLE = (
    OSError,
    EOFError,
    SafetensorError,
    RuntimeError,
    ValueError,
    LookupError,
    AttributeError,
    TypeError,
)
_FIX = "A file must hold the PyTorch weights of RadImageNet's or MedicalNet's ResNet."


class UnavailableError(InputError):
    """A network could not be loaded."""

    def __init__(self, name: str, error: Exception, fix: str) -> None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        self.cause = f"cannot use {name}: {lines[0].rstrip('.:')}"
        super().__init__(f"--extractor: {self.cause}. {fix}")


class PretrainedNetwork(ABC):
    name: str  # As the user gave it.
    family: str  # For the names of figures, as in FD-DINOv2-S.
    method: str  # What it is, and what it is shown, in sentences.
    module: nn.Module

    @cached_property
    def digest(self) -> str:
        """Stands for all that its features depend on, other than the volume."""
        digest = hashlib.sha256(f"{self.method} {self.module}".encode())
        for tensor in self.module.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @abstractmethod
    def views(self, volume: Tensor) -> Descriptors:
        """From (depth, height, width) in HU to (row, feature) for each view, such as a plane."""

    def describe(self, values: np.ndarray, geometry: Geometry) -> Descriptors:
        """Return the features of each view of a volume of any modality."""
        hounsfield, _ = ct_like(values.astype(np.float32), geometry.window, geometry.modality)
        return self.views(torch.from_numpy(hounsfield))


class SliceNetwork(PretrainedNetwork):
    method = (
        f"It saw up to {_SLICES} evenly spaced slices in each plane, resized bilinearly to "
        f"{_SIDE} by {_SIDE}, with a wide, a soft-tissue and a bone window as its three colours."
    )
    device: torch.device

    @abstractmethod
    def _features(self, pictures: Tensor) -> Tensor:
        """From (slice, colour, row, column) in [0, 1] to (slice, feature)."""

    @torch.no_grad()
    def __call__(self, slices: Tensor) -> Tensor:
        """From (slice, row, column) in HU to (slice, feature)."""
        low, high = _WINDOWS.T[:, :, None, None]
        colours = ((slices[:, None] - low) / (high - low)).clamp(0, 1)
        pictures = F.interpolate(colours, _SIDE, mode="bilinear", antialias=True)
        return self._features(pictures.to(self.device)).flatten(1).cpu()

    def views(self, volume: Tensor) -> Descriptors:
        return {
            plane: self(volume.movedim(axis, 0)[evenly(volume.shape[axis], _SLICES)]).numpy()
            for axis, plane in enumerate(_PLANES)
        }


class HubNetwork(SliceNetwork):
    """The pooled output of an image model from the Hugging Face hub or from a folder."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device, folder = name, device, Path(name).expanduser()
        self._precision = "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"
        try:
            import transformers

            folder = folder if folder.is_dir() else fetch(name)
            model = transformers.AutoModel.from_pretrained(
                folder,
                dtype=torch.float32,  # By default, it would be that of the stored weights.
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,
                local_files_only=True,
            )
            self.module = model.eval().to(device)
            self(torch.zeros(1, 8, 8))
        except (*_UNREADABLE, ImportError) as error:
            fix = f"Name an image model in safetensors, such as {DEFAULT_NETWORK}, or its folder."
            raise UnavailableError(name, error, fix) from None
        self.family = re.sub(r"[\W_]", "", model.config.model_type)
        self.method += f" It ran in {self._precision}, and its pooled output was taken."
        if model.config.model_type == "dinov2":
            size = _VIT_SIZES.get(model.config.hidden_size, model.config.hidden_size)
            self.family = f"DINOv2-{size}"
            self.method = (
                f"That is a ViT-{size}/{model.config.patch_size}. {self.method} The FD-DINOv2 of "
                "Stein et al. (2023) has a ViT-L/14 and bicubic resizing, and is another figure."
            )

    def _features(self, pictures: Tensor) -> Tensor:
        mean, deviation = _IMAGENET[:, :, None, None].to(pictures.device)
        with autocast(pictures.device, self._precision):
            return self.module(pixel_values=(pictures - mean) / deviation).pooler_output.float()


class RadImageNet(SliceNetwork):
    family = "RadImageNet"

    def __init__(self, name: str, resnet: nn.Module, device: torch.device) -> None:
        self.name, self.device, self.module = name, device, resnet.to(device)

    def _features(self, pictures: Tensor) -> Tensor:
        return self.module(2 * pictures - 1)


class MedicalNet(PretrainedNetwork):
    family = "MedicalNet"
    method = (
        f"It saw each volume whole, at up to {' by '.join(map(str, _LARGEST_VOLUME))} voxels, "
        "scaled to a mean of 0 and a variance of 1."
    )

    def __init__(self, name: str, resnet: nn.Module, device: torch.device) -> None:
        self.name, self._device, self.module = name, device, resnet.to(device)

    @torch.no_grad()
    def views(self, volume: Tensor) -> Descriptors:
        voxels = torch.from_numpy(shrunk(volume.numpy(), _LARGEST_VOLUME)).to(self._device)
        scaled = (voxels - voxels.mean()) / (voxels.std() + 1e-6)
        return {"volumes": self.module(scaled[None, None]).cpu().numpy()}


def _resnet_weights(path: Path) -> dict[str, Tensor]:
    """Read a ResNet's weights under torchvision's names, without any head."""
    if path.suffix == ".safetensors":
        stored = load_file(path)
    else:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    weights = {}
    for key, value in dict(stored.get("state_dict", stored)).items():
        part, _, rest = key.removeprefix("module.").removeprefix("backbone.").partition(".")
        if (part := _NUMBERED.get(part, part)) in _NUMBERED.values():
            weights[f"{part}.{rest}"] = value
    if "conv1.weight" not in weights:
        raise ValueError("it holds no ResNet")
    return weights


def _resnet_of(weights: dict[str, Tensor]) -> nn.Module:
    from monai.networks.nets import ResNet

    def blocks_in(layer: int) -> int:
        return len({key.split(".")[1] for key in weights if key.startswith(f"layer{layer}.")})

    first, layers = weights["conv1.weight"], range(1, 5)
    resnet = ResNet(
        block="bottleneck" if "layer1.0.conv3.weight" in weights else "basic",
        layers=[blocks_in(layer) for layer in layers],
        block_inplanes=[len(weights[f"layer{layer}.0.conv1.weight"]) for layer in layers],
        spatial_dims=first.ndim - 2,
        n_input_channels=first.shape[1],
        conv1_t_stride=2,
        shortcut_type="B" if "layer2.0.downsample.0.weight" in weights else "A",
        feed_forward=False,
        bias_downsample="layer2.0.downsample.0.bias" in weights,
    )
    resnet.load_state_dict(weights)
    return resnet.eval()


def _dilated(resnet: nn.Module) -> nn.Module:
    """MedicalNet's last two stages dilate their kernels, where MONAI's halve the volume."""
    for stage, dilation in _DILATIONS.items():
        for part in resnet.get_submodule(stage).modules():
            if isinstance(part, nn.Conv3d):
                part.stride = (1, 1, 1)
                if part.kernel_size == (3, 3, 3):
                    part.dilation = part.padding = (dilation,) * 3
            elif isinstance(shortcut := getattr(part, "downsample", None), partial):
                shortcut.keywords["stride"] = 1
    return resnet


def load_network(name: str, device: torch.device) -> PretrainedNetwork:
    """Load a feature extractor from the hub, from a folder, or from a ResNet's file of weights."""
    path = Path(name).expanduser()
    if not path.is_file():
        return HubNetwork(name, device)
    try:
        weights = _resnet_weights(path)
        kernels = tuple(weights["conv1.weight"].shape[1:])
        if kernels == (3, 7, 7):
            return RadImageNet(name, _resnet_of(weights), device)
        if kernels == (1, 7, 7, 7):
            return MedicalNet(name, _dilated(_resnet_of(weights)), device)
        raise ValueError(f"its first layer's kernels have the shape {kernels}")
    except pickle.UnpicklingError:  # PyTorch's own message advises loading it unsafely.
        raise UnavailableError(name, ValueError("it is no file of plain weights"), _FIX) from None
    except _UNREADABLE as error:
        raise UnavailableError(name, error, _FIX) from None
