"""`torch.compile`, one block at a time, or a one-line notice if this machine cannot compile."""

import torch

from unet3d.models.network import Network


def compile_blocks(model: Network, device: torch.device, backend: str = "inductor") -> str | None:
    """Compile each block in place. Return None, or the reason why this machine cannot compile."""
    try:
        trial = torch.ones(2, device=device, requires_grad=True)
        torch.compile(lambda values: values.sin().sum(), backend=backend)(trial).backward()
    except Exception as error:  # No C++ compiler, no Triton, a card that is too old, and so on.
        lines = str(error).strip().splitlines()
        return lines[0] if lines else type(error).__name__
    blocks = model.blocks() or [model]
    # The blocks share their code, and each shape counts as a recompilation of it.
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 2 * len(blocks))
    config.suppress_errors = True  # A block that fails to compile runs in eager mode.
    for block in blocks:
        block.compile(backend=backend, dynamic=False)
    return None
