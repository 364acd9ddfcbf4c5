"""What about a machine would stop or endanger a run."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from unet3d.checks.doctor import builds
from unet3d.checks.doctor.topology import Card, Topology
from unet3d.data.stream.loader import free_shared_memory
from unet3d.runtime.memory import GIB, available_memory
from unet3d.structs import Finding

_NCCL_SHARED_MEMORY = GIB // 2
_RANK_MEMORY = 2 * GIB


@dataclass(frozen=True)
class Wheel:
    version: str
    cuda: str | None
    architectures: Sequence[str]
    sees_cards: bool

    @classmethod
    def installed(cls) -> "Wheel":
        usable = torch.cuda.is_available()
        return cls(str(torch.__version__), torch.version.cuda, torch.cuda.get_arch_list(), usable)

    def runs_on(self, capability: str) -> bool:
        """A binary kernel runs on later cards of its generation, and PTX on any later card."""
        card = int(capability.replace(".", ""))
        built = re.findall(r"(sm|compute)_(\d+)", " ".join(self.architectures))
        return any(
            int(number) <= card and (kind == "compute" or int(number) // 10 == card // 10)
            for kind, number in built
        )


@dataclass(frozen=True)
class Resources:
    """Free bytes."""

    memory: int
    shared_memory: int
    disk: int

    @classmethod
    def measure(cls, folder: Path) -> "Resources":
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        return cls(available_memory(), free_shared_memory(), shutil.disk_usage(existing).free)


def check_software(topology: Topology, cards: Sequence[Card], wheel: Wheel) -> Iterator[Finding]:
    subject, driver_cuda = f"torch {wheel.version}", topology.driver_cuda
    if not topology.cards:
        if not wheel.sees_cards:
            found = "nvidia-smi is absent, gives no answer or lists no card"
            yield Finding("no-gpu", "GPU", found, "Training will use the CPU", fatal=False)
        return
    machine = topology.driver or "0", [card.capability for card in cards or topology.cards]
    commands = [f"pip install {each}" for each in builds.pip_installs(builds.build_for(*machine))]
    install = f"Run `{' && '.join(commands)}`"
    if not wheel.sees_cards and (needed := builds.driver_needed(*machine)):
        found = f"is too old for any build of torch, so the {topology.cards[0].name} stays idle"
        yield Finding(
            "old-driver", f"Driver {topology.driver}", found, f"Update it to {needed} or later"
        )
    elif wheel.cuda is None:
        found = f"is a CPU build, so the {topology.cards[0].name} stays idle"
        yield Finding("cpu-wheel", subject, found, install)
    elif driver_cuda and int(wheel.cuda.split(".")[0]) > int(driver_cuda.split(".")[0]):
        found = f"needs CUDA {wheel.cuda}, but driver {topology.driver} stops at {driver_cuda}"
        yield Finding("old-driver", subject, found, f"{install}, or update the driver")
    elif not wheel.sees_cards:
        fix = "Check CUDA_VISIBLE_DEVICES, and reboot if the driver was just updated"
        yield Finding("no-device", subject, "sees none of the cards that nvidia-smi lists", fix)
    else:
        for card in cards:
            if card.capability[:1].isdecimal() and not wheel.runs_on(card.capability):
                found = f"has no kernels for the {card.name} (compute capability {card.capability})"
                yield Finding("no-kernels", subject, found, install)


def check_resources(
    free: Resources, parameters: int, local_ranks: int, on_gpu: bool, checkpoints: int
) -> Iterator[Finding]:
    """Warnings only: the sizes are estimates, and a run stops cleanly if they come true."""
    model = 4 * parameters
    # A checkpoint is four model sizes. Besides those kept: the best, the next, and two exports.
    needs = [
        (
            "low-disk",
            "Disk",
            free.disk,
            model * (4 * (checkpoints + 2) + 2),
            "Free some space, or lower train.keep_checkpoints",
        ),
        (
            "low-memory",
            "RAM",
            free.memory,
            local_ranks * (_RANK_MEMORY + 2 * model),
            "End other jobs, or start fewer processes",
        ),
    ]
    if on_gpu and local_ranks > 1:
        fix = "In Docker, pass --shm-size=8g"
        needs.append(("small-shm", "/dev/shm", free.shared_memory, _NCCL_SHARED_MEMORY, fix))
    for code, subject, has, needed, fix in needs:
        if has < needed:
            found = f"{has / GIB:.2f} GiB is free, and the job needs about {needed / GIB:.2f}"
            yield Finding(code, subject, found, fix, fatal=False)


def visible_cards(topology: Topology, count: int | None = None) -> list[Card]:
    """The cards behind torch's first `count` devices."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)[:count]
    return topology.among([str(torch.cuda.get_device_properties(i).uuid) for i in devices])
