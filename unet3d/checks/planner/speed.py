"""How long a step's computation takes: estimated for a card, and timed on this CPU."""

import time
from collections.abc import Callable

import torch

from unet3d.checks.planner.plan import Plan, Planner
from unet3d.config.schema import Config
from unet3d.runtime.devices import autocast
from unet3d.training.optimizers import OptimizerSettings, make_optimizer

# A larger step would take a CPU too long, or too much memory, to be worth trying.
_MOST_TIMED_FLOPS, _MOST_TIMED_PARAMETERS = 2e11, 10_000_000
_CPU = torch.device("cpu")


def _seconds(work: Callable[[], object]) -> float:
    work()  # The first time also prepares the convolutions.
    began = time.perf_counter()
    for _ in range(2):
        work()
    return (time.perf_counter() - began) / 2


def _time_step(config: Config, planner: Planner, precision: str) -> float:
    blueprint, train = planner.blueprint(config), config.train
    network = blueprint.network()
    settings = OptimizerSettings(train.optimizer, train.lr, (0.9, 0.99), train.weight_decay)
    optimizer = make_optimizer(settings, dict(network.named_parameters()))

    def step() -> None:
        for _ in range(train.accumulation):
            with autocast(_CPU, precision):
                loss = blueprint.trial_loss(network)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _seconds(step)


def _seconds_a_flop(precision: str) -> float:
    layer, volume = torch.nn.Conv3d(32, 32, 3, padding=1), torch.ones(4, 32, 8, 32, 32)
    with torch.no_grad(), autocast(_CPU, precision):
        return _seconds(lambda: layer(volume)) / (2 * layer.weight.numel() * volume[:, 0].numel())


def compute_seconds(config: Config, plan: Plan, planner: Planner) -> tuple[float | None, str]:
    """Return the time of one step without its communication, and where that figure comes from."""
    target = plan.target
    if target.capability is not None:
        if plan.estimated_seconds is None:
            return None, "unknown, since the card's speed is. Name a --gpu"
        method = f"estimated for {target.processes} x {target.name} from its peak speed, not timed"
        return plan.estimated_seconds - plan.communication_seconds, method
    is_small = plan.flops <= _MOST_TIMED_FLOPS and plan.parameters <= _MOST_TIMED_PARAMETERS
    if is_small and plan.fits:
        return _time_step(config, planner, plan.precision), "from steps timed on this CPU"
    method = "estimated from one convolution timed on this CPU"
    return plan.flops * _seconds_a_flop(plan.precision), method
