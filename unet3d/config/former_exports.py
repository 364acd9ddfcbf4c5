"""Give a spec to an export that stores none: one of version 1 or 2, or one assembled by hand."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from unet3d.config.keys import defaults, flatten
from unet3d.config.schema import STAGE_NETWORK, UNET
from unet3d.config.spec import scale_keys
from unet3d.runtime.plugins import TARGET
from unet3d.structs import AFFINE, AUGMENTATION

_STAGE = "super_resolution"
_TARGETS = {"epsilon": "noise", "sample": "clean", "v_prediction": "v", "flow_prediction": "flow"}
_SCHEDULES = {"linear": "linear", "squaredcos_cap_v2": "cosine"}
_DIFFUSION = ("sampler", "sampling_steps", "step_placement", "autoguidance", "times", "min_snr")
_FRAMING = (
    *("spacing", "spacing_tolerance", "pooling"),
    *("crop", "crop_margin", "channels", "source_modality"),
)


def _unshifted_schedules(count: int) -> dict[tuple[str, bool], np.ndarray]:
    """The alphas_cumprod of each `diffusion.schedule`, with and without a zero terminal SNR."""
    times = np.arange(count + 1) / count
    cosine = np.cos((times + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = {
        "linear": np.linspace(1e-4, 0.02, count),
        "cosine": np.minimum(1 - cosine[1:] / cosine[:-1], 0.999),
    }
    schedules = {("straight", False): ((1 - times) ** 2 / ((1 - times) ** 2 + times**2))[1:]}
    for name, each in betas.items():
        alpha = np.cumprod(1 - each) ** 0.5
        schedules[name, False] = alpha**2
        schedules[name, True] = ((alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])) ** 2
    return schedules


def schedule_of(scheduler: dict[str, Any]) -> tuple[str, bool, float]:
    """Return the schedule, its zero terminal SNR and its shift, from a scheduler's config.

    A shifted schedule is stored as its betas alone, so each candidate's shift is solved for at the
    middle timestep, and the candidate is then compared at every timestep.
    """
    if scheduler.get("trained_betas") is None:
        name = _SCHEDULES[scheduler["beta_schedule"]]
        return name, bool(scheduler.get("rescale_betas_zero_snr")), 1.0
    stored = np.cumprod(1 - np.array(scheduler["trained_betas"]))
    count = len(stored)
    times, middle = np.arange(1, count + 1) / count, (count - 1) // 2
    errors = {}
    for (name, zero_snr), plain in _unshifted_schedules(count).items():
        if (plain[-1] == 0) == (stored[-1] == 0):
            noise_ratio = (1 / stored[middle] - 1) / (1 / plain[middle] - 1)
            shift = float(f"{noise_ratio ** (0.5 / times[middle]):.5g}")
            shifted = plain / (plain + (1 - plain) * shift ** (2 * times))
            errors[name, zero_snr, shift] = np.abs(shifted - stored).max()
    best = min(errors, key=errors.__getitem__)
    if not errors[best] < 1e-3:
        raise ValueError("its noise schedule is none of unet3d's")
    return best


def _augmentation_keys(index: dict[str, Any]) -> dict[str, Any]:
    """A condition's own vector comes with augmentation labels, whether they were used or not."""
    vector = (index.get("channels") or {}).get("vector")
    if vector in ([], [*AUGMENTATION], [*AUGMENTATION, *AFFINE]):
        return {"data.augment.tell_model": bool(vector)}
    return {}


def implied_spec(folder: Path, index: dict[str, Any]) -> dict[str, Any]:
    scheduler = json.loads((folder / "scheduler" / "scheduler_config.json").read_bytes())
    schedule, zero_snr, shift = schedule_of(scheduler)
    framing, space, vocabulary = index["framing"], index["space"], index["vocabulary"]
    condition = {k: v for k, v in index["condition"].items() if k not in ("fitted", _STAGE)}
    named = [name for name, value in vocabulary.get("labels", {}).items() if value]
    keys = {
        f"model.{TARGET}": (index.get("network") or {}).get(TARGET, UNET),
        "data.modality": index.get("modality", "ct"),
        "data.shape": index["shape"],
        "data.patch": index["patch"],
        "data.labels": named if vocabulary.get("ignored") else None,
        **{f"data.{name}": framing.get(name, defaults()[f"data.{name}"]) for name in _FRAMING},
        **scale_keys(index),
        **_augmentation_keys(index),
        "diffusion.timesteps": scheduler["num_train_timesteps"],
        "diffusion.target": _TARGETS[scheduler["prediction_type"]],
        "diffusion.schedule": schedule,
        "diffusion.zero_terminal_snr": zero_snr,
        "diffusion.shift": shift,
        **{f"diffusion.{name}": index[name] for name in _DIFFUSION if name in index},
        **{key: value for key, value in defaults().items() if key.startswith("condition.")},
        **flatten(condition, "condition."),
        "space.name": space["name"],
    }
    if space["name"] == "wavelet":
        keys |= {f"space.{name}": space[name] for name in ("factors", "detail_gain")}
    if keys[f"model.{TARGET}"] == STAGE_NETWORK:
        network = json.loads((folder / "unet" / "config.json").read_bytes())
        keys["data.patch"] = network["shape"]
        if _STAGE in index["condition"]:
            keys["cascade.factors"] = [network["factors"]]
            keys |= {
                "cascade.widths": network["widths"],
                "cascade.blocks": network["coarse_blocks"],
            }
    return keys
