"""Keep the heartbeat going through work that is many passes long, such as patches and tiles."""

from contextlib import AbstractContextManager

from torch.nn.modules.module import register_module_forward_pre_hook

from unet3d.runtime.heartbeat import Heartbeat


def beating(heartbeat: Heartbeat, phase: str, detail: str = "") -> AbstractContextManager[object]:
    """Within it, every layer that starts counts as progress."""
    return register_module_forward_pre_hook(lambda *_: heartbeat.beat(phase, detail))
