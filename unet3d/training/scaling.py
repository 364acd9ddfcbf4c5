"""The loss scale that keeps fp16 gradients away from zero and from infinity.

It follows the ranks' agreement on each step. `torch.amp.GradScaler` would follow each rank's own
gradients, which differ once they are sharded, and would wait for the GPU a second time.
"""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
_GROW_AFTER_STEPS = 2000


@dataclass
class LossScale:
    scale: float = INITIAL_SCALE
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.scale /= 2
        elif self.good_steps == _GROW_AFTER_STEPS:
            self.scale, self.good_steps = 2 * self.scale, 0
