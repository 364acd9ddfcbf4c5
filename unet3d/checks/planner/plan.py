"""From the counted pass to a whole step's memory, traffic and time."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from unet3d.checks.planner.counting import PassCost
from unet3d.checks.planner.passes import Passes
from unet3d.checks.planner.targets import Target
from unet3d.config import build
from unet3d.config.schema import UNET, Config
from unet3d.models.cpu_kernels import as_on_a_gpu
from unet3d.models.kernels import switch
from unet3d.runtime.devices import choose_precision
from unet3d.runtime.errors import InputError
from unet3d.runtime.memory import GIB
from unet3d.training.muon import scratch_values

RUNTIME = "runtime (estimate)"
_CPU_RUNTIME_BYTES = 0.5 * GIB  # Python with torch loaded, and the convolutions' scratch space.
_CPU_HEAP_BYTES = 0.45 * GIB  # Freed tensors of up to 32 MB, which glibc keeps for reuse.
_CUDA_RUNTIME_BYTES = 0.75 * GIB  # The context, cuDNN and NCCL.
_CUDA_SLACK = 0.1  # cuDNN's workspace and the allocator's fragmentation, as a share of the tensors.
_SHARE_OF_PEAK = {True: 0.6, False: 0.25}  # In fp32, and on tensor cores.
_LINK_BYTES_PER_SECOND = 5e9  # Through host memory.


@dataclass(frozen=True)
class Plan:
    target: Target
    precision: str
    parameters: int
    flops: int  # For each process and step, as are the bytes.
    saved_activations: int
    memory: dict[str, float]
    communication: float

    @property
    def total_memory(self) -> float:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.total_memory <= self.target.memory

    @property
    def communication_seconds(self) -> float:
        return self.communication / _LINK_BYTES_PER_SECOND

    @property
    def estimated_seconds(self) -> float | None:
        """Assumes that communication overlaps with nothing."""
        exact = self.precision == "fp32"
        peak = self.target.fp32_peak if exact else self.target.half_peak
        if peak is None:
            return None
        compute = self.flops / (peak * 1e12 * _SHARE_OF_PEAK[exact])
        return compute + self.communication_seconds

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "fits": self.fits,
            "target": self.target.name,
            "processes": self.target.processes,
            "precision": self.precision,
            "parameters": self.parameters,
            "flops_per_step": self.flops,
            "saved_activation_bytes": self.saved_activations,
            "memory_bytes": {part.split()[0]: round(size) for part, size in self.memory.items()},
            "total_memory_bytes": round(self.total_memory),
            "available_memory_bytes": round(self.target.memory),
            "communication_bytes_per_step": round(self.communication),
            "estimated_step_seconds": self.estimated_seconds,
        }

    def __str__(self) -> str:
        target, seconds = self.target, self.estimated_seconds
        rows = {
            "Parameters": f"{self.parameters / 1e6:.2f} M",
            "Work a step": f"{self.flops / 1e12:.3g} TFLOP",
            **{f"Memory: {part}": f"{size / GIB:.2f} GiB" for part, size in self.memory.items()},
            "Memory in all": f"{self.total_memory / GIB:.2f} of {target.memory / GIB:.2f} GiB",
            "Communication a step": f"{self.communication / 1e6:,.0f} MB",
        }
        if seconds:
            rows["Step time (estimate)"] = f"{seconds:.2g} s"
        lines = [f"{target.processes} x {target.name}, in {self.precision}. For each process:"]
        lines += [f"  {name:<28}{value}" for name, value in rows.items()]
        return "\n".join([*lines, "It fits." if self.fits else "It does not fit."])


class UncountableError(InputError):
    """A user's network that looks at its tensors' values, which the planner's do not have."""


def _runtime(target: Target, tensors: float, activations: float) -> float:
    if target.capability is None:
        return _CPU_RUNTIME_BYTES + min(2 * activations, _CPU_HEAP_BYTES)
    return _CUDA_RUNTIME_BYTES + _CUDA_SLACK * tensors


def _memory(
    config: Config, target: Target, cost: PassCost, sent: float, beside: int
) -> dict[str, float]:
    hardware, ranks, model = config.hardware, target.processes, 4 * cost.parameters
    on_gpu, full = target.capability is not None, hardware.sharding == "full"
    resident = 0 if hardware.cpu_offload and on_gpu else 1
    share = resident / ranks if full else 1
    moments = model * (2 if config.train.optimizer == "adamw" else 1)
    # On one process, gradients appear as activations go. DDP and accumulation hold them all along.
    held = ranks > 1 or config.train.accumulation > 1 or full
    memory = {
        "weights": model * share,
        "gradients": model * share if held else cost.peak_with_gradients - cost.peak,
        "optimizer": moments * resident / (1 if hardware.sharding == "none" else ranks),
        "average": float(model * resident * (1 + config.keeps_guide)),
        "activations": float(cost.peak + beside),
        # Two blocks gathered and one being reduced, or the compressed copy of the gradients.
        "buffers": 4.0 * cost.largest_block if full else model * sent * (ranks > 1 and sent < 1),
    }
    if config.train.optimizer == "muon":  # Its iteration takes the activations' place.
        update = model + (2 if on_gpu else 4) * scratch_values(cost.parameters, ranks)
        memory["buffers"] += max(update - memory["gradients"] - memory["activations"], 0)
    if not resident:  # Validation brings the EMA to the card.
        memory["buffers"] = max(memory["buffers"], model * (1 + config.keeps_guide) - cost.saved)
    return {**memory, RUNTIME: _runtime(target, sum(memory.values()), cost.peak)}


class Planner:
    """Remembers its counts, because a search for what fits tries many similar configs."""

    def __init__(self, target: Target, running: build.Blueprint | None = None) -> None:
        """A running job passes its own blueprint, which knows its cohort."""
        self.target, self._running = target, running
        self._counts: dict[str, Any] = {}

    def blueprint(self, config: Config) -> build.Blueprint:
        blueprint = self._running.with_config(config) if self._running else build.blueprint(config)
        blueprint.channels()  # Opens the space and fits the condition, on real tensors.
        return blueprint

    def _passes(self, config: Config) -> Passes:
        precision = choose_precision(config.hardware.precision, [self.target.capability])
        return Passes(self.blueprint(config), precision)

    def _count(self, passes: Passes, count: Callable[[Passes], Any], *settings: object) -> Any:
        config = passes.blueprint.config
        shapes = [config.model, config.data, config.space, config.condition, config.autoencoder]
        key = repr(
            [count, shapes, config.train.part, config.hardware.fused, passes.precision, settings]
        )
        if key not in self._counts:
            on_gpu, kernels = self.target.capability is not None, self.target.kernels
            if kernels is None:
                kernels = switch.are_wanted(on_gpu)
            with (
                as_on_a_gpu() if on_gpu else nullcontext(),
                switch.assumed(kernels and config.hardware.fused),
            ):
                try:
                    self._counts[key] = count(passes)
                except (RuntimeError, AssertionError) as error:
                    if config.model.class_name == UNET:
                        raise
                    raise UncountableError(
                        f"The planner cannot run {config.model.class_name} on tensors without "
                        f"values ({type(error).__name__}: {str(error).strip()[:200]})."
                    ) from None
        return self._counts[key]

    def sampling_memory(self, config: Config, parameters: int) -> float:
        """What `unet3d sample` needs for one volume at a time."""
        passing = self._count(self._passes(config), Passes.sampling_bytes)
        # A guide has weights of its own, and at most as much again once they are cast.
        tensors = 4 * parameters * (1 + 2 * config.keeps_guide) + passing
        return tensors + _runtime(self.target, tensors, passing)

    def plan(self, config: Config) -> Plan:
        target, accumulation, hardware = self.target, config.train.accumulation, config.hardware
        passes, size = self._passes(config), config.train.batch_size
        recompute = hardware.gradient_checkpointing, hardware.checkpoint_levels
        cost, precision = self._count(passes, Passes.training, size, recompute), passes.precision
        beside = size * passes.condition_bytes(config.data.example_shape)
        if passes.blueprint.patch or passes.blueprint.space.autoencoder is not None:
            beside += self._count(passes, Passes.space_bytes)
            if config.train.preview_every or config.train.quality_samples:
                # These are of the whole volume, and may need more than a step.
                beside = max(beside, self._count(passes, Passes.sampling_bytes) - cost.peak)
        # The bytes in which a gradient travels, over those in which it is held.
        sent = build.reduce_dtype(hardware, precision, target.capability is not None).itemsize / 4
        # A ring moves (n - 1) / n of a tensor to gather or to scatter it.
        rings = {"none": 2 * sent, "optimizer": 2 * sent + 1, "full": (2 + sent) * accumulation}
        ring = 4 * cost.parameters * (1 - 1 / target.processes)
        return Plan(
            target=target,
            precision=precision,
            parameters=cost.parameters,
            flops=cost.flops * accumulation,
            saved_activations=cost.saved,
            memory=_memory(config, target, cost, sent, beside),
            communication=ring * rings[config.hardware.sharding],
        )


def is_surely_small(config: Config, parameters: int, memory: float) -> bool:
    """A generous bound that spares small jobs the seconds that counting takes."""
    voxels = config.train.batch_size * math.prod(config.data.shape)
    if (model := config.model).class_name != UNET:
        return False
    layers = len(model.block_out_channels) * (2 * model.layers_per_block + 2)
    return 4 * (8 * layers * max(model.block_out_channels) * voxels + 6 * parameters) < memory / 2
