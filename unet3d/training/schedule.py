"""The learning rate as a function of the step."""

import math
from dataclasses import dataclass

_DECAY_FRACTION = 0.2  # "wsd" decays over this last part of the steps after the warm-up.


@dataclass(frozen=True)
class LearningRate:
    peak: float
    warmup_steps: int
    total_steps: int
    decay: str  # "cosine", "constant" or "wsd"

    def at(self, step: int) -> float:
        """Return the learning rate at `step`, which counts from 1 to `total_steps`."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak
        if self.decay == "wsd":  # Warm-up, stable, decay (Hu et al., 2024).
            remaining = (self.total_steps + 1 - step) / (self.total_steps - self.warmup_steps)
            return self.peak * min(remaining / _DECAY_FRACTION, 1)
        done = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak * (1 + math.cos(math.pi * done)) / 2


def scaled_rate(rate: float, global_batch: int, rule: str) -> float:
    """Scale a learning rate that was tuned for a batch of one volume to the global batch size."""
    factors = {"none": 1, "sqrt": math.sqrt(global_batch), "linear": global_batch}
    return rate * factors[rule]
