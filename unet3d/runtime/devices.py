"""Choose the device and the precision."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import torch

from unet3d.runtime.errors import InputError
from unet3d.runtime.memory import available_cores
from unet3d.runtime.placement import Placement

_BF16_FLAGS = {"amx_bf16", "avx512_bf16"}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(requested: str, placement: Placement) -> torch.device:
    """Pick this rank's device without creating a CUDA context."""
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(
            f"A CUDA device was asked for, but torch {torch.__version__} sees none. Run "
            "`unet3d doctor` to see why, or use the CPU (hardware=cpu)."
        )
    return torch.device("cuda", placement.local_rank % torch.cuda.device_count())


def capability_of(device: torch.device) -> int | None:
    """The major compute capability, or None on a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def choose_precision(requested: str, capabilities: Sequence[int | None]) -> str:
    """Pick what the job's oldest card runs natively.

    `torch.cuda.is_bf16_supported()` will not do: it counts emulation and says yes on Turing.
    """
    oldest = min((each for each in capabilities if each is not None), default=None)
    if requested == "bf16" and oldest is not None and oldest < 8:
        raise InputError(
            f"The precision is bf16, but a card has compute capability {oldest}.x and bf16 needs "
            "8.0. Use fp16 or auto."
        )
    if requested != "auto":
        return requested
    if oldest is None or oldest < 7:
        return "fp32"
    return "bf16" if oldest >= 8 else "fp16"


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies in bf16 itself. Elsewhere torch emulates it, more slowly."""
    with suppress(OSError):
        return bool(_BF16_FLAGS.intersection(Path("/proc/cpuinfo").read_text().split()))
    return False


def share_threads(threads: int | None, local_ranks: int) -> None:
    """Share the cores among the ranks. `accelerate launch` leaves each only one thread."""
    if threads is not None:
        torch.set_num_threads(max(min(threads, available_cores()) // local_ranks, 1))


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    reduced = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if reduced else None, enabled=reduced)


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape, which only the training step repays.

    Elsewhere it reuses what it found here, and picks by its heuristics for other shapes.
    """
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, without the wait for a card that a copy from ordinary memory makes."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")
