"""Randomness as a function of a seed and a position, with no state to save or restore."""

import hashlib

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """Hash the parts to 63 bits, the same on every machine and in every release."""
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") >> 1


def numpy_generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))


def torch_generator(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))


def seed_default_generator(*parts: int | str, device: torch.device) -> None:
    """Seed what takes no generator: dropout and weight initialisation."""
    if device.type == "cuda":
        torch.cuda.manual_seed(derive_seed(*parts))
    else:
        torch.default_generator.manual_seed(derive_seed(*parts))
