"""Start from weights that were trained before (`train.init_from`)."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from unet3d.errors import InputError, bullet_list

_EXPORTED = "diffusion_pytorch_model.safetensors"
_PLACES = (f"model/unet/{_EXPORTED}", f"unet/{_EXPORTED}", _EXPORTED, "ema.safetensors")


def _read(path: Path) -> dict[str, Tensor]:
    file = next((each for each in (path, *map(path.joinpath, _PLACES)) if each.is_file()), None)
    if file is None:
        raise InputError(
            f"train.init_from: no weights at {path}. Give a run folder, an exported model, a "
            "checkpoint folder or a state_dict file."
        )
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        weights = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The loaders raise many kinds of error on a foreign file.
        raise InputError(
            f"train.init_from: {file} is damaged or holds more than tensors "
            f"({type(error).__name__}). Save it with torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(weights, dict) and isinstance(weights.get(key), dict):
            weights = weights[key]
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise InputError(
            f"train.init_from: {file} is not a state_dict. Save it with "
            "torch.save(model.state_dict(), path)."
        )
    return weights


def read_initial_weights(path: Path, model: nn.Module) -> dict[str, Tensor]:
    """Return weights that fit `model`, which may be on the meta device."""
    # DDP and torch.compile prefix the names of the model that they wrap.
    weights = {
        str(name).replace("_orig_mod.", "").removeprefix("module."): tensor
        for name, tensor in _read(path).items()
    }
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    expected = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    differences = [
        f"{name}: {found.get(name, 'absent')} in the file, {expected.get(name, 'absent')} here"
        for name in expected | found
        if found.get(name) != expected.get(name)
    ]
    if differences:
        raise InputError(
            f"train.init_from: {path} holds another model:\n{bullet_list(differences, 6)}\n"
            "Use the model config that it was trained with."
        )
    return weights
