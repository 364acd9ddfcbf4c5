"""Name a model by what it computes."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from unet3d.runtime.upgrades import settings_for_digest


def weights_digest(model: Any, weights: Mapping[str, torch.Tensor] | None = None) -> str:
    """SHA-256 of a diffusers model's settings, and of its own weights or these."""
    # A network that is built in Python, and never saved, need not have a config that JSON can hold.
    items = settings_for_digest(getattr(model, "config", {})).items()
    settings = {key: value for key, value in items if not key.startswith("_")}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, own in model.state_dict().items():
        tensor = own if weights is None else weights[name]
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
