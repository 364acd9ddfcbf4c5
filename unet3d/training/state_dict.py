"""Convert a training state to and from unsharded tensors by name, as a checkpoint stores them.

`torch.distributed.checkpoint.state_dict` fails on both sharded optimisers: it does not gather
ZeRO's moments, and cannot name the plain shards that are optimised under FSDP.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from unet3d.models.network import with_weights
from unet3d.training.ema import restore_buffers
from unet3d.training.state import TrainState

Named = dict[str, Tensor]
Gather = Callable[[Any], list[Any]]
_OPTIMIZER = "optimizer."


def _local_moments(state: TrainState) -> dict[str, Named]:
    """Return this rank's optimiser state by kind ("exp_avg", "step"...) and then by parameter."""
    optimizer = state.parallel.local_optimizer(state.optimizer)
    moments: dict[str, Named] = defaultdict(dict)
    for name, piece in state.parallel.pieces.items():
        for kind, tensor in optimizer.state.get(piece, {}).items():
            moments[kind][name] = tensor
    return moments


def _gather_moment_names(
    moments: dict[str, Named], gather: Gather
) -> dict[str, dict[str, float | None]]:
    """Return the parameters for which any rank holds each kind of optimiser state.

    A step count is small enough to be sent with its name. Any other tensor's value is None.
    """
    local: dict[str, dict[str, float | None]] = {}
    for kind, tensors in moments.items():
        local[kind] = {}
        for name, tensor in tensors.items():
            local[kind][name] = tensor.item() if tensor.ndim == 0 else None
    merged: dict[str, dict[str, float | None]] = defaultdict(dict)
    for from_rank in gather(local):
        for kind, values in from_rank.items():
            merged[kind].update(values)
    return merged


def export_tensors(state: TrainState, gather: Gather, keep: bool) -> Iterator[tuple[str, Named]]:
    """Yield the state as named groups of tensors, one for each file of a checkpoint.

    No group is larger than the model, which bounds the host memory that a save needs. With sharding
    this runs collective operations, so every rank must iterate to the end. Only a rank that wants
    the result passes `keep`.
    """
    parallel = state.parallel
    moments = _local_moments(state)

    def unshard(pieces: Mapping[str, Tensor], names: Iterable[str]) -> Named:
        tensors = {}
        for name in names:
            tensor = parallel.whole(name, pieces.get(name))
            if keep:
                tensors[name] = tensor
        return tensors

    with torch.no_grad():
        if parallel.shards_weights:
            weights = unshard(parallel.pieces, parallel.shapes)
        else:
            weights = dict(parallel.pieces)
    yield "model", weights | state.ema.saved_buffers()
    del weights
    parallel.complete(state.ema)
    yield "ema", state.ema.state_dict()
    if state.export.guide is not None:
        yield "guide", state.export.guide.state_dict()
    if not parallel.shards_moments:
        for kind, tensors in moments.items():
            yield _OPTIMIZER + kind, tensors
        return

    for kind, values in _gather_moment_names(moments, gather).items():
        counts = {name: torch.tensor(value) for name, value in values.items() if value is not None}
        if counts:
            yield _OPTIMIZER + kind, counts
        else:
            yield _OPTIMIZER + kind, unshard(moments[kind], values)


@torch.no_grad()
def import_tensors(state: TrainState, groups: Iterator[tuple[str, Named]]) -> None:
    """Load this rank's shards of a checkpoint's tensors into `state`.

    The optimiser's hyperparameters are not stored. They come from the config.
    """
    parallel = state.parallel
    optimizer = parallel.local_optimizer(state.optimizer)
    names = {piece: name for name, piece in parallel.pieces.items()}
    optimised = []  # The optimiser's state_dict numbers the parameters in this order.
    for param_group in optimizer.param_groups:
        optimised.extend(param_group["params"])
    moments: dict[int, Named] = defaultdict(dict)
    for group, tensors in groups:
        if group == "model":
            for name, piece in parallel.pieces.items():
                piece.copy_(tensors[name][parallel.rows(name)])
        elif group == "ema":
            state.ema.load_state_dict(tensors)
            restore_buffers(state)
        elif group == "guide":
            state.export.guide = with_weights(state.ema, tensors)
        else:
            kind = group.removeprefix(_OPTIMIZER)
            for index, piece in enumerate(optimised):
                name = names[piece]
                if name not in tensors:
                    continue
                # Both branches copy, so that the file does not stay memory-mapped.
                if tensors[name].ndim == 0:
                    moments[index][kind] = tensors[name].clone()
                else:
                    rows = parallel.rows(name)
                    moments[index][kind] = torch.empty_like(piece).copy_(tensors[name][rows])
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
