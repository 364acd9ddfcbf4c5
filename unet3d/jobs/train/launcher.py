"""Settings made on the `accelerate launch` side, so that none is silently ignored."""

import os
import re
from collections.abc import Sequence

from unet3d.config.schema import Config
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.runtime.placement import Placement
from unet3d.runtime.signals import accelerate_command


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _launcher_number(flag: str) -> int | None:
    """accelerate passes some of its flags on in no way, so read its command line."""
    pattern = rf" --{flag.replace('_', '[_-]')}[ =](\d+)"
    found = re.search(pattern, accelerate_command() or "")
    return int(found[1]) if found else None


def _wants_compilation() -> bool:
    """Left set, it would make accelerate compile the whole wrapped model."""
    backend = os.environ.pop("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    if backend not in ("no", "inductor"):
        raise InputError(
            f"accelerate is set to compile with {backend}, and unet3d uses inductor alone. "
            "Pass --dynamo_backend no, and set hardware.compile=true to compile."
        )
    return backend == "inductor"


def warn_of_mixed_recipe(overrides: Sequence[str]) -> None:
    """A large model or a full-size preset is seldom meant for the demo's few, fast steps."""
    chosen = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
    small = {"model": ("tiny", "small", "small-3d", "small-wavelet"), "data": ("phantom", "folder")}
    mixed = [
        f"{key}={chosen[key]}" for key in small if chosen.get(key, small[key][0]) not in small[key]
    ]
    if mixed and "experiment" not in chosen and Placement.from_environment().is_main:
        say(
            f"Warning: with no experiment=, {' '.join(mixed)} gets the recipe of experiment=demo, "
            "which is made for minutes on a CPU. For a real run, add experiment=full or "
            "experiment=prostate."
        )


def _adopt(config: Config, compiles: bool) -> None:
    hardware = config.hardware
    if hardware.device == "auto" and _is_on("ACCELERATE_USE_CPU"):
        hardware.device = "cpu"
    # The launcher also says "no" when nothing was asked for, so that cannot mean fp32.
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision == "fp8":
        raise InputError("accelerate is set to fp8. Use hardware.precision=fp16 or bf16 instead.")
    if precision in ("fp16", "bf16"):
        if hardware.precision == "auto":
            hardware.precision = "fp16" if precision == "fp16" else "bf16"
        elif hardware.precision != precision:
            say(f"Warning: hardware.precision={hardware.precision} overrules --mixed_precision.")
    hardware.compile |= compiles
    accumulation = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    accumulation = str(_launcher_number("gradient_accumulation_steps") or accumulation)
    if accumulation not in ("1", str(config.train.accumulation)):
        raise InputError(
            f"accelerate is set to accumulate {accumulation} batches, but train.accumulation is "
            f"{config.train.accumulation}. Set train.accumulation={accumulation}."
        )


def adopt_launcher_settings(*configs: Config) -> None:
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if _is_on(f"ACCELERATE_USE_{plugin}"):
            raise InputError(
                f"accelerate is set up for {plugin}, and unet3d trains with DDP. Choose multi-GPU "
                "in `accelerate config`, or pass --multi_gpu."
            )
    compiles = _wants_compilation()
    for config in configs:
        _adopt(config, compiles)
    asked = _launcher_number("num_processes") or 1
    if Placement.from_environment().world_size == 1 and asked > 1:
        say(
            f"Warning: accelerate started one process, not {asked}. Pass --multi_gpu in place of "
            "--cpu; it starts CPU ranks too."
        )
