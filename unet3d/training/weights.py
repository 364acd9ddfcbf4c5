"""Read pretrained weights from a run, an exported model, a checkpoint or a state_dict file."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from unet3d.runtime.errors import InputError
from unet3d.runtime.integrity import require_whole_weights

_EXPORTED = "diffusion_pytorch_model.safetensors"
# Where the weights may be inside a folder, in the order of the search.
_LOCATIONS = (
    f"model/unet/{_EXPORTED}",
    f"unet/{_EXPORTED}",
    f"model/{_EXPORTED}",
    _EXPORTED,
    "ema.safetensors",
)


def read_weights(path: Path, key: str) -> dict[str, Tensor]:
    """Return the state_dict at `path`. Errors name `key`, the config key that gave the path."""
    candidates = [path] + [path / location for location in _LOCATIONS]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise InputError(
            f"{key}: no weights at {path}. Give a run folder, an exported model, a "
            "checkpoint folder or a state_dict file."
        )
    if file.suffix == ".safetensors":
        require_whole_weights(file)
    try:
        if file.suffix == ".safetensors":
            weights: Any = load_file(file)
        else:
            weights = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The loaders raise many kinds of error on a foreign file.
        raise InputError(
            f"{key}: {file} is damaged or holds more than tensors "
            f"({type(error).__name__}). Save it with torch.save(model.state_dict(), path)."
        ) from None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(weights, dict) and isinstance(weights.get(wrapper), dict):
            weights = weights[wrapper]
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise InputError(
            f"{key}: {file} is not a state_dict. Save it with torch.save(model.state_dict(), path)."
        )
    # DDP and torch.compile prefix the names of the model that they wrap.
    return {
        str(name).replace("_orig_mod.", "").removeprefix("module."): tensor
        for name, tensor in weights.items()
    }
