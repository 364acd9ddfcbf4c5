"""Name a model by what it computes."""

import hashlib
import json
from typing import Any

import torch


def weights_digest(model: Any) -> str:
    """SHA-256 of a diffusers model's settings and weights."""
    settings = {key: value for key, value in model.config.items() if not key.startswith("_")}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
