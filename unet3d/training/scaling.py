"""Dynamic loss scaling, which keeps fp16 gradients from underflowing and overflowing.

The scale follows the step's result, which is the same on every rank. `torch.amp.GradScaler` would
follow each rank's own gradients, which differ once they are sharded, and would wait for the GPU a
second time.
"""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
_GROW_AFTER_STEPS = 2000


@dataclass
class LossScale:
    scale: float = INITIAL_SCALE
    good_steps: int = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the scale has fallen below 1.

        Such a scale only rounds gradients to zero, so the overflows must have another cause.
        """
        return self.scale < 1

    def update(self, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after a long run of steps without one.

        Call this only if the step's loss was finite. No scale can mend a loss that was not.
        """
        if overflowed:
            self.scale /= 2
            self.good_steps = 0
            return
        self.good_steps += 1
        if self.good_steps == _GROW_AFTER_STEPS:
            self.scale *= 2
            self.good_steps = 0
