"""The values that each key accepts. Imports no torch, so that a mistake is refused at once."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unet3d.config.schema import FORMAT_VERSION, Config, DataConfig, DiffusionConfig
from unet3d.errors import InputError, bullet_list
from unet3d.models.layout import read_layout
from unet3d.runtime.formats import check_version

# A test of a value that is not null, and the words for what passes it.
Rule = tuple[Callable[[Any], bool], str]

POSITIVE: Rule = (lambda value: 0 < value < math.inf, "a number above 0")
NOT_NEGATIVE: Rule = (lambda value: 0 <= value < math.inf, "0 or more")
PROBABILITY: Rule = (lambda value: 0 <= value <= 1, "a number from 0 to 1")
FRACTION: Rule = (lambda value: 0 <= value < 1, "a number from 0 to below 1")
PATH: Rule = (lambda value: bool(value.strip()), "a path, or null")


def one_of(*names: str) -> Rule:
    return (lambda value: value in names, " or ".join(names))


def list_of(length: int, test: Callable[[Any], bool], words: str) -> Rule:
    def passes(values: list[Any]) -> bool:
        numbers = all(isinstance(value, int | float) for value in values)
        return len(values) == length and numbers and test(values)

    return (passes, words)


def _all(rule: Rule) -> Callable[[Any], bool]:
    return lambda values: all(map(rule[0], values))


RULES: dict[str, Rule] = {
    "run.dir": PATH,
    "data.root": PATH,
    "data.cache_dir": PATH,
    "data.phantoms": NOT_NEGATIVE,
    "data.shape": list_of(3, _all(POSITIVE), "[depth,height,width], each 1 or more"),
    "data.spacing": list_of(3, _all(POSITIVE), "[depth,height,width] in mm, each above 0"),
    "data.window": list_of(
        2, lambda pair: -32768 <= pair[0] < pair[1] <= 32767, "[low,high] in HU, low below high"
    ),
    "data.crop_margin": NOT_NEGATIVE,
    "data.labels": (lambda names: 0 < len(set(names)) == len(names), "different labels, or null"),
    "data.hu_slope": POSITIVE,
    "data.hu_intercept": (math.isfinite, "a number"),
    "data.trust": one_of("auto", "qform", "sform"),
    "data.on_error": one_of("stop", "skip"),
    "data.validation_fraction": FRACTION,
    "data.limit": POSITIVE,
    "data.augment.flip_probability": PROBABILITY,
    "data.augment.zoom_probability": PROBABILITY,
    "data.augment.zoom_range": list_of(
        2, lambda pair: 0.5 <= pair[0] <= pair[1] <= 2, "[low,high] between 0.5 and 2"
    ),
    "model.layers_per_block": POSITIVE,
    "model.norm_num_groups": POSITIVE,
    "model.dropout": FRACTION,
    "model.attention_head_dim": POSITIVE,
    "diffusion.timesteps": (lambda value: value >= 2, "2 or more"),
    "diffusion.schedule": one_of("linear", "cosine", "straight"),
    "diffusion.target": one_of("noise", "clean", "v", "flow"),
    "diffusion.shift": (lambda value: 0.1 <= value <= 100, "a number from 0.1 to 100, or null"),
    "diffusion.times": one_of("uniform", "logit-normal"),
    "diffusion.min_snr": POSITIVE,
    "diffusion.sampler": one_of("ddpm", "ddim", "dpm++", "dpm++sde"),
    "diffusion.sampling_steps": POSITIVE,
    "space.name": one_of("voxel", "wavelet"),
    "space.factors": list_of(3, lambda values: set(values) <= {1, 2}, "three of 1 or 2"),
    "space.detail_gain": POSITIVE,
    "condition.name": one_of("none", "mask", "joint", "class", "inpaint"),
    "condition.drop_probability": FRACTION,
    "condition.guidance": (lambda value: 0 <= value <= 100, "a number from 0 to 100"),
    "condition.regions": one_of("random", "labels", "both"),
    "train.steps": POSITIVE,
    "train.epochs": POSITIVE,
    "train.batch_size": POSITIVE,
    "train.accumulation": POSITIVE,
    "train.optimizer": one_of("adamw", "muon"),
    "train.lr": POSITIVE,
    "train.lr_schedule": one_of("cosine", "constant"),
    "train.lr_scaling": one_of("none", "sqrt", "linear"),
    "train.warmup_steps": NOT_NEGATIVE,
    "train.betas": list_of(2, _all(FRACTION), "two numbers from 0 to below 1"),
    "train.weight_decay": NOT_NEGATIVE,
    "train.max_grad_norm": POSITIVE,
    "train.ema_decay": FRACTION,
    "train.init_from": PATH,
    "train.checkpoint_every": POSITIVE,
    "train.keep_checkpoints": POSITIVE,
    "train.validate_every": NOT_NEGATIVE,
    "train.validation_cases": POSITIVE,
    "train.quality_samples": (lambda value: value == 0 or value >= 4, "0, or 4 or more"),
    "train.preview_every": NOT_NEGATIVE,
    "train.preview_count": POSITIVE,
    "train.preview_steps": POSITIVE,
    "train.max_skipped_steps": POSITIVE,
    "hardware.device": one_of("auto", "cuda", "cpu"),
    "hardware.precision": one_of("auto", "fp32", "fp16", "bf16"),
    "hardware.checkpoint_levels": POSITIVE,
    "hardware.sharding": one_of("none", "optimizer", "full"),
    "hardware.workers": NOT_NEGATIVE,
    "hardware.transport": one_of("auto", "p2p", "shm", "socket"),
    "watchdog.timeout": POSITIVE,
    "watchdog.join_timeout": POSITIVE,
    "watchdog.memory_reserve_gib": NOT_NEGATIVE,
}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys to dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _recipe_problems(diffusion: DiffusionConfig) -> Iterator[str]:
    if not diffusion.zero_terminal_snr and diffusion.schedule != "straight":
        return
    cause = "diffusion.zero_terminal_snr" if diffusion.zero_terminal_snr else "diffusion.schedule"
    if diffusion.target == "noise":
        yield (
            f"{cause} ends in pure noise, where predicting the noise says nothing of the volume. "
            "Use diffusion.target=v."
        )
    elif diffusion.min_snr is not None:
        yield (
            f"{cause} ends in pure noise, which diffusion.min_snr weighs at 0, so the first "
            "sampling step would never be trained. Use diffusion.min_snr=null."
        )


def _problems(config: Config) -> Iterator[str]:
    values = flatten(asdict(config))
    for key, (passes, words) in RULES.items():
        if values[key] is not None and not passes(values[key]):
            yield f"{key} is {values[key]!r}. Use {words}."
    for key in ("diffusion.sampling_steps", "train.preview_steps"):
        if values[key] > config.diffusion.timesteps:
            yield f"{key} is {values[key]}. Use at most diffusion.timesteps."
    yield from _recipe_problems(config.diffusion)
    condition = config.condition
    guidable = condition.drop_probability and condition.name not in ("none", "joint")
    if condition.guidance != 1 and not guidable:
        yield (
            "condition.guidance needs a mask, class or inpaint condition, and a "
            "condition.drop_probability above 0. Use 1."
        )
    if config.run.wandb_project and find_spec("wandb") is None:
        yield 'run.wandb_project is set, but wandb is missing. Run pip install ".[wandb]".'
    hardware = config.hardware
    if hardware.cpu_offload and hardware.sharding != "full":
        yield "hardware.cpu_offload needs hardware.sharding=full. Add it."
    if hardware.checkpoint_levels and not hardware.gradient_checkpointing:
        yield "hardware.checkpoint_levels needs hardware.gradient_checkpointing=true. Add it."
    if hardware.sharding == "full" and config.train.optimizer == "muon":
        yield "hardware.sharding=full splits the matrices that Muon needs whole. Use optimizer."
    model = config.model
    try:
        read_layout(
            model.down_block_types,
            model.up_block_types,
            model.block_out_channels,
            model.norm_num_groups,
        )
    except InputError as error:
        yield f"model.{error}"


def check(config: Config) -> None:
    check_version("The config", config.format_version, FORMAT_VERSION)
    if problems := list(_problems(config)):
        raise InputError(f"The config cannot be used:\n{bullet_list(problems)}")


def require_data(data: DataConfig) -> None:
    if data.root is None and not data.phantoms:
        raise InputError("data.root is not set. Add data.root=DIR, the folder with your scans.")
    if data.root is not None and not Path(data.root).expanduser().exists():
        raise InputError(f"data.root: {data.root} does not exist. Point it at your scans.")
