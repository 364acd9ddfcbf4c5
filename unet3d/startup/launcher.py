"""Settings made on the `accelerate launch` side, so that none is silently ignored."""

import os
import re

import psutil

from unet3d.config.schema import Config
from unet3d.errors import InputError
from unet3d.runtime.console import say
from unet3d.runtime.placement import Placement


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _processes_asked_for() -> int:
    try:
        command = " ".join(psutil.Process(os.getppid()).cmdline())
    except psutil.Error:
        return 1
    found = re.match(r"(?:\S+ ){0,2}\S*accelerate launch .*?--num[_-]processes[ =](\d+)", command)
    return int(found[1]) if found else 1


def adopt_launcher_settings(config: Config) -> None:
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if _is_on(f"ACCELERATE_USE_{plugin}"):
            raise InputError(
                f"accelerate is set up for {plugin}, and unet3d trains with DDP. Choose multi-GPU "
                "in `accelerate config`, or pass --multi_gpu."
            )
    hardware = config.hardware
    if hardware.device == "auto" and _is_on("ACCELERATE_USE_CPU"):
        hardware.device = "cpu"
    # The launcher also says "no" when nothing was asked for, so that cannot mean fp32.
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if hardware.precision == "auto" and precision in ("fp16", "bf16"):
        hardware.precision = precision
    accumulation = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if accumulation not in ("1", str(config.train.accumulation)):
        raise InputError(
            f"accelerate is set to accumulate {accumulation} batches, but train.accumulation is "
            f"{config.train.accumulation}. Set train.accumulation={accumulation}."
        )
    if Placement.from_environment().world_size == 1 and (asked := _processes_asked_for()) > 1:
        say(
            f"Warning: accelerate started one process, not {asked}. Pass --multi_gpu in place of "
            "--cpu; it starts CPU ranks too."
        )
