"""Open a trained autoencoder: a run of ours, or a MONAI `AutoencoderKL` with its arguments."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet3d.models.autoencoder import Autoencoder3D, MonaiAutoencoder
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import NewerFormatError
from unet3d.training.weights import read_weights

_KEY = "space.autoencoder"
_OWN_CLASSES = {cls.__name__: cls for cls in (Autoencoder3D, MonaiAutoencoder)}
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")


def _find_config(path: Path) -> tuple[Path, dict[str, Any]]:
    """Return the folder under `path` that holds the autoencoder, and its parsed config.json."""
    for subfolder in ("model/autoencoder", "autoencoder", "model", "."):
        folder = path / subfolder
        file = folder / "config.json"
        if file.is_file():
            try:
                return folder, dict(json.loads(file.read_bytes()))
            except (ValueError, TypeError) as error:
                raise InputError(f"{_KEY}: {file} is not a JSON object ({error}).") from None
    raise InputError(
        f"{_KEY}: {path} holds no autoencoder. Give the folder of a run with "
        "train.part=autoencoder, or one with a MONAI AutoencoderKL's config.json and weights."
    )


def open_autoencoder(path: Path, monai_range: Sequence[float]) -> Any:
    """Load the autoencoder at `path`, frozen and in evaluation mode.

    `monai_range` is the range of values that it was trained on, if it is a plain MONAI model.
    """
    folder, config = _find_config(path)
    files = [file for file in sorted(folder.iterdir()) if file.suffix in _WEIGHT_SUFFIXES]
    if len(files) != 1:
        raise InputError(f"{_KEY}: {folder} holds {len(files)} files of weights. Keep one there.")
    weights = read_weights(files[0], _KEY)
    arguments = {key: value for key, value in config.items() if not key.startswith("_")}
    own_class = _OWN_CLASSES.get(str(config.get("_class_name")))
    try:
        if own_class is not None:
            model = own_class(**arguments)
            model.load_state_dict(weights)
        else:
            model = MonaiAutoencoder(arguments=arguments, value_range=list(monai_range))
            model.model.load_state_dict(weights)
    except NewerFormatError:
        raise
    except (TypeError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(
            f"{_KEY}: cannot load {folder}: {str(error)[:400]}\nconfig.json must hold the "
            "arguments with which these weights were made, as plain values."
        ) from None
    return model.requires_grad_(False).eval()
