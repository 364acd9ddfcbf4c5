"""The learning rate as a function of the step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LearningRate:
    peak: float
    warmup_steps: int
    total_steps: int
    decay: str  # "cosine" or "constant"

    def at(self, step: int) -> float:
        """The rate for step 1, 2, ... `total_steps`."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak
        done = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak * (1 + math.cos(math.pi * done)) / 2


def scaled_rate(rate: float, global_batch: int, rule: str) -> float:
    """Scale a rate that was tuned for one volume a step."""
    return rate * {"none": 1, "sqrt": math.sqrt(global_batch), "linear": global_batch}[rule]
