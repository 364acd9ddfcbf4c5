"""The three ways to spread a model over ranks, behind one interface.

Each gives the optimiser plain tensors, called `pieces`. A piece is a whole parameter, or this
rank's shard of its rows. Clipping, loss scaling, the EMA and checkpoints therefore use the same
code for all three.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from unet3d.models.network import Network
from unet3d.runtime.group import sum_over_ranks
from unet3d.training.optimizers import OptimizerSettings, make_optimizer

_COMPRESSORS = {
    torch.float16: default_hooks.fp16_compress_hook,
    torch.bfloat16: default_hooks.bf16_compress_hook,
}


def match_gradient_strides(model: nn.Module) -> None:
    """Give gradients their parameter's strides, which DDP's buckets expect.

    Autograd does so itself except along axes of size 1, as in 1x1x1 and 1x3x3 kernels.
    """
    for parameter in model.parameters():
        if parameter.requires_grad and 1 in parameter.shape and parameter.ndim > 1:
            parameter.register_hook(partial(_with_strides_of, parameter))


def _with_strides_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


class Replicated:
    """Distributed data parallel (DDP): every rank holds the whole model and optimiser state.

    Gradients are all-reduced in `reduce_dtype`.
    """

    shards_moments = False
    shards_weights = False

    def __init__(self, model: Network, accelerator: Accelerator, reduce_dtype: torch.dtype) -> None:
        self.device: torch.device = accelerator.device
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self._model = model
        self._accelerator = accelerator
        self._wrapped = self._wrap(reduce_dtype)

    def _wrap(self, reduce_dtype: torch.dtype) -> nn.Module:
        self.pieces: dict[str, nn.Parameter] = dict(self._model.named_parameters())
        match_gradient_strides(self._model)
        wrapped = self._accelerator.prepare_model(self._model)
        is_ddp = isinstance(wrapped, nn.parallel.DistributedDataParallel)
        if is_ddp and reduce_dtype in _COMPRESSORS:
            # The hook divides before it sums. An overflow shows as infinity, which skips the step.
            wrapped.register_comm_hook(None, _COMPRESSORS[reduce_dtype])
        return wrapped

    @property
    def has_buckets(self) -> bool:
        """Whether the gradients are kept in DDP's all-reduce buckets."""
        return isinstance(self._wrapped, nn.parallel.DistributedDataParallel)

    def make_optimizer(self, settings: OptimizerSettings) -> torch.optim.Optimizer:
        return make_optimizer(settings, self.pieces)

    def local_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Return the optimiser that holds this rank's moments."""
        return optimizer

    @contextmanager
    def training_pass(self, reduce: bool) -> Iterator[nn.Module]:
        """Yield the wrapped model for one pass, which all-reduces the gradients if `reduce`.

        Calling the wrapped model runs collective operations. It is therefore reachable only from
        here, and only the training step uses it.
        """
        with nullcontext() if reduce else self._accelerator.no_sync(self._wrapped):
            yield self._wrapped

    def gradients(self) -> list[Tensor]:
        return [piece.grad for piece in self.pieces.values() if piece.grad is not None]

    def total_norm(self, norm_by_rank: Sequence[float]) -> float:
        """Combine the gradient norms that the ranks measured into that of the whole model."""
        return sum(norm_by_rank) / len(norm_by_rank)

    def rows(self, name: str) -> slice:
        """Return the rows of the whole parameter that make up this rank's piece."""
        return slice(None)

    def whole(self, name: str, piece: Tensor | None) -> Tensor:
        """Join the ranks' pieces of a tensor shaped like parameter `name`, with an all-reduce."""
        joined = torch.zeros(self.shapes[name], device=self.device)
        if piece is not None:
            joined[self.rows(name)] = piece
        return sum_over_ranks(joined).cpu()

    @torch.no_grad()
    def complete(self, ema: nn.Module) -> None:
        """Fill in the rows of the EMA that other ranks update. Every rank must call this."""
        if self.shards_weights:
            for name, weight in ema.named_parameters():
                weight.copy_(self.whole(name, weight[self.rows(name)]))

    @contextmanager
    def ready_to_run(self, ema: nn.Module, guide: nn.Module | None) -> Iterator[None]:
        """Gather the EMA's shards. Move an offloaded EMA and guide to the device, and then back."""
        self.complete(ema)
        original_device = next(ema.parameters()).device
        networks = nn.ModuleList([ema])
        if guide is not None:
            networks.append(guide)
        networks.to(self.device)
        yield
        networks.to(original_device)


class ShardedOptimizer(Replicated):
    """DDP, with each parameter's moments on one rank only (ZeRO stage 1)."""

    shards_moments = True

    def make_optimizer(self, settings: OptimizerSettings) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow to import.

        return make_optimizer(settings, self.pieces, ZeroRedundancyOptimizer)

    def local_optimizer(self, optimizer: Any) -> torch.optim.Optimizer:
        return optimizer.optim


class FullySharded(Replicated):
    """Fully sharded data parallel (FSDP2): each rank has some rows of every weight.

    Gradients and moments are sharded in the same way. With `offload`, shards are kept on the host.
    """

    shards_moments = True
    shards_weights = True

    def __init__(
        self, model: Network, accelerator: Accelerator, reduce_dtype: torch.dtype, offload: bool
    ) -> None:
        self._offload = offload
        super().__init__(model, accelerator, reduce_dtype)

    def _wrap(self, reduce_dtype: torch.dtype) -> nn.Module:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        settings: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (dist.get_world_size(),)),
            "mp_policy": fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_dtype),
        }
        if self._offload:
            settings["offload_policy"] = fsdp.CPUOffloadPolicy(self.device.type == "cuda")
        units: list[nn.Module] = [self._model, *self._model.blocks()]
        for unit in reversed(units):  # FSDP needs the inner modules to be sharded first.
            fsdp.fully_shard(unit, **settings)
        self._sharded: dict[str, Any] = dict(self._model.named_parameters())
        self.pieces = {}
        for name, weight in self._sharded.items():
            shard = weight.to_local()
            if shard.numel() > 0:
                self.pieces[name] = nn.Parameter(shard.detach(), weight.requires_grad)
        return self._model

    @contextmanager
    def training_pass(self, reduce: bool) -> Iterator[nn.Module]:
        # Every pass reduces the gradients, since unsharded ones would not fit in memory.
        yield self._wrapped

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        for name, weight in self._sharded.items():
            if name in self.pieces and weight.grad is not None:
                # FSDP may have moved the shard, to pad or to pin it.
                self.pieces[name].data = weight.to_local()
                self.pieces[name].grad = weight.grad.to_local()
            weight.grad = None
        return super().gradients()

    def total_norm(self, norm_by_rank: Sequence[float]) -> float:
        return math.hypot(*norm_by_rank)

    def rows(self, name: str) -> slice:
        rows_per_rank = math.ceil(self.shapes[name][0] / dist.get_world_size())
        start = rows_per_rank * dist.get_rank()
        return slice(start, start + rows_per_rank)
