"""Check the arguments of the pipeline's public calls, and say what is wrong with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from unet3d.diffusion.sampling import Edit
from unet3d.runtime.errors import InputError
from unet3d.structs import Tensors


def either(**spellings: Any) -> Any:
    """Return the value of an argument that has both diffusers' name and ours."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(spellings)} are both given. Keep one.")
    return given[0] if given else None


def whole_number(what: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{what} is {value!r}. Use a whole number from 0 up.")
    return int(value)


def sample_indices(asked: object, generator: object, latents: object) -> list[int]:
    """`asked` is a count or the indices. Without it, the latents or generators give the count."""
    if isinstance(asked, Iterable):
        return [whole_number("An index", index) for index in asked]
    if asked is not None:
        return list(range(whole_number("The number of samples", asked)))
    if isinstance(latents, Tensor) and latents.ndim:
        return list(range(len(latents)))
    return list(range(len(generator) if isinstance(generator, Sequence) else 1))


def one_generator_each(generator: Any, count: int) -> list[torch.Generator]:
    generators = list(generator) if isinstance(generator, Sequence) else [generator] * count
    if len(generators) != count or not all(isinstance(g, torch.Generator) for g in generators):
        raise InputError(f"Give one torch.Generator, or one for each of the {count} volumes.")
    return generators


def checked_latents(latents: object, shape: Sequence[int], name: str = "latents") -> Tensor:
    """`shape` is that of one volume's latents."""
    if not isinstance(latents, Tensor) or latents.shape[1:] != tuple(shape):
        found = tuple(latents.shape) if isinstance(latents, Tensor) else type(latents).__name__
        raise InputError(
            f"{name} must be a tensor of (batch, {', '.join(map(str, shape))}), as encode "
            f"returns. It is {found}."
        )
    return latents


def checked_timesteps(timesteps: int | Tensor, volumes: int, count: int) -> Tensor:
    """`count` is the length of the schedule."""
    steps = torch.as_tensor(timesteps).flatten()
    fits = len(steps) in (1, volumes) and not steps.is_floating_point()
    if not (fits and steps.min() >= 0 and steps.max() < count):
        raise InputError(
            f"timesteps is {timesteps}. Give a whole number from 0 to {count - 1}, or one for "
            "each volume."
        )
    return steps


def as_edit(callback: Callable[[int, Tensor, Tensors], Tensors | None]) -> Edit:
    """Adapt a `callback_on_step_end`, which takes and returns a dict, and check its results."""

    def edit(step: int, timestep: Tensor, x_t: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        given = {"latents": x_t, "estimate": clean}
        changed = callback(step, timestep, dict(given))
        if changed is None:
            changed = {}
        if not isinstance(changed, Mapping) or any(
            name not in given or getattr(tensor, "shape", None) != given[name].shape
            for name, tensor in changed.items()
        ):
            raise InputError(
                'callback_on_step_end must return a dict with "estimate", "latents" or both, each '
                f"of the shape {tuple(clean.shape)}, or else None."
            )
        x_t = changed.get("latents", x_t).detach().to(x_t)
        clean = changed.get("estimate", clean).detach().to(clean)
        if not (x_t.isfinite().all() and clean.isfinite().all()):
            raise InputError(
                f"callback_on_step_end gave values that are not finite at step {step}. Weaken it."
            )
        return x_t, clean

    return edit
