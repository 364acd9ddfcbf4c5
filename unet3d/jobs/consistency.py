"""Refuse ranks that disagree, and a resume that would change what is being trained."""

import hashlib
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import unet3d
from unet3d.checks.doctor import transports
from unet3d.config.keys import as_keys, comparable, marks_of
from unet3d.config.schema import Config
from unet3d.config.stored import require_same_settings
from unet3d.config.types import Mark
from unet3d.pipeline.export import CODE
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError, bullet_list
from unet3d.runtime.placement import Placement
from unet3d.runtime.plugins import file_of


def _code_digest(config: Config) -> str:
    digest = hashlib.sha256()
    own = filter(Path.is_file, (file_of(str(section.class_name)) for section in config.plugins))
    for path in (*sorted(Path(unet3d.__file__).parent.rglob("*.py")), *own):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def identity(config: Config, device: torch.device) -> dict[str, Any]:
    """What must be equal on all ranks."""
    keys = comparable(as_keys(config))
    return {
        "unet3d version": f"{unet3d.__version__} (code {_code_digest(config)})",
        "torch version": torch.__version__,
        "device type": device.type,
        **{name: os.environ.get(name) for name in transports.VARIABLES},
        **{key: value for key, value in keys.items() if Mark.PER_MACHINE not in marks_of(key)},
    }


def require_same(what: str, per_rank: Sequence[Mapping[str, Any]]) -> None:
    first = per_rank[0]
    differences = [
        f"{key}: {first.get(key, 'absent')} on rank 0, {other.get(key, 'absent')} on rank {rank}"
        for rank, other in enumerate(per_rank)
        for key in {**first, **other}
        if first.get(key) != other.get(key)
    ]
    if differences:
        raise InputError(
            f"The ranks disagree on {what}:\n{bullet_list(differences)}\n"
            "Give every node the same command, code and data."
        )


def card_of(device: torch.device) -> str | None:
    """Names the physical card, whatever CUDA_VISIBLE_DEVICES calls it."""
    if device.type != "cuda":
        return None
    return f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"


def require_own_cards(cards: Sequence[str | None]) -> None:
    for rank, card in enumerate(cards):
        if card is not None and cards.index(card) != rank:
            raise InputError(
                f"Ranks {cards.index(card)} and {rank} would share the GPU {card}. Start no more "
                "processes than there are cards (--num_processes, CUDA_VISIBLE_DEVICES). Under "
                "SLURM, use --ntasks-per-node=1 and let the launcher start one process a card."
            )


def require_one_job(placement: Placement) -> None:
    """SLURM tasks that know nothing of each other would all train on the first card."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks.isdigit() and int(tasks) > placement.world_size // placement.local_size:
        raise InputError(
            f"srun started {tasks} tasks, and each would run its own copy of this job. Use "
            "--ntasks-per-node=1 with torchrun, as scripts/train.slurm does. If the tasks are "
            "meant to be separate runs, unset SLURM_STEP_NUM_TASKS."
        )


def require_same_run(stored: Path, config: Config) -> None:
    require_same_settings(stored, config)
    for file in {file_of(str(section.class_name)) for section in config.plugins}:
        exported = stored.parent / "model" / CODE / file.name
        if file.is_file() and exported.is_file() and file.read_bytes() != exported.read_bytes():
            say(f"Warning: {file} has changed. The run goes on with the new code.")
