"""The models that `benchmarks.step` compares. Each runs in a process of its own."""

import math
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from unet3d import build
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.runtime.devices import autocast
from unet3d.runtime.memory import prefer_huge_pages
from unet3d.training.compilation import compile_blocks


def monai_unet(config: Config, device: str) -> torch.nn.Module:
    from monai.networks.nets import DiffusionModelUNet

    widths = config.model.block_out_channels
    return DiffusionModelUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        num_res_blocks=config.model.layers_per_block,
        channels=widths,
        attention_levels=[each.startswith("Attn") for each in config.model.down_block_types],
        norm_num_groups=config.model.norm_num_groups,
        num_head_channels=min(config.model.attention_head_dim, widths[-1]),
        use_flash_attention=device == "cuda",
    )


@dataclass(frozen=True)
class Contender:
    name: str  # ours, plain, monai or compiled
    overrides: list[str]
    device: str
    precision: str

    def model(self) -> tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
        config = load_config([*self.overrides, f"hardware.fused={self.name != 'plain'}"])
        if self.name != "monai":
            ours = build.unet(config)
            return ours, lambda noisy, timesteps: ours(noisy, timesteps).sample

        theirs = monai_unet(config, self.device)
        unit = 2 ** (len(config.model.block_out_channels) - 1)

        def padded(noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
            depth, height, width = noisy.shape[2:]
            padding = (0, -width % unit, 0, -height % unit, 0, -depth % unit)
            return theirs(F.pad(noisy, padding), timesteps)[:, :, :depth, :height, :width]

        return theirs, padded

    def batch(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        config = load_config(self.overrides)
        size = config.train.batch_size
        noisy = torch.randn(size, 1, *config.data.shape, device=device)
        return noisy, torch.full((size,), 500, device=device)

    def flops(self) -> int:
        with FakeTensorMode():
            predict = self.model()[1]
            with FlopCounterMode(display=False) as counter:
                predict(*self.batch("cpu")).sum().backward()
        return counter.get_total_flops()


def timed(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def matmul_peak(device: str, precision: str) -> float:
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device)
    with autocast(torch.device(device), precision):
        matrix = matrix @ torch.eye(size, device=device)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix, device) for _ in range(8))


def allocate_as_shipped(tuned: bool) -> None:
    """For the processes started next: torch reads the setting when it is imported."""
    os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    if tuned:
        prefer_huge_pages()


def serve(contender: Contender, connection: Connection) -> None:
    """Answer "step", "denoise" and "memory" until told to stop."""
    device, tuned = torch.device(contender.device), contender.name in ("ours", "compiled")
    torch.backends.cudnn.benchmark = True
    model, predict = contender.model()
    model.to(device)
    if contender.name == "compiled" and (reason := compile_blocks(model, device)):
        raise RuntimeError(reason)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=tuned or None)
    noisy, timesteps = contender.batch(contender.device)

    def step() -> None:
        with autocast(device, contender.precision):
            loss = (predict(noisy, timesteps).float() - noisy).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def denoise() -> None:
        with torch.no_grad(), autocast(device, contender.precision):
            predict(noisy, timesteps)

    def memory() -> float:
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    while request := connection.recv():
        try:
            work = {"step": step, "denoise": denoise}.get(request)
            connection.send(timed(work, contender.device) if work else memory())
        except torch.OutOfMemoryError:
            connection.send(math.inf)
        torch.cuda.empty_cache()  # The contenders share the card.
