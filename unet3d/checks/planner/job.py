"""Every stage from scans to samples: the autoencoder if one must be trained, training, sampling."""

from dataclasses import dataclass, replace
from typing import Any

from unet3d.checks.planner.advice import advice, cheapest_overrides
from unet3d.checks.planner.plan import Plan, Planner
from unet3d.config.schema import Config
from unet3d.runtime.memory import GIB


@dataclass(frozen=True)
class Stage:
    config: Config
    plan: Plan


class JobPlan:
    def __init__(self, config: Config, planner: Planner) -> None:
        self._planner = planner
        self.training = Stage(config, planner.plan(config))
        self.sampling_memory = planner.sampling_memory(config, self.training.plan.parameters)
        self.autoencoder: Stage | None = None
        if config.needs_autoencoder:
            first = replace(config, train=replace(config.train, part="autoencoder"))
            self.autoencoder = Stage(first, planner.plan(first))

    @property
    def _samples(self) -> bool:
        return self.sampling_memory <= self._planner.target.memory

    @property
    def fits(self) -> bool:
        stages = filter(None, (self.autoencoder, self.training))
        return self._samples and all(stage.plan.fits for stage in stages)

    def _overrides(self, stage: Stage) -> list[str] | None:
        return [] if stage.plan.fits else cheapest_overrides(stage.config, self._planner)

    def as_json(self) -> dict[str, Any]:
        def record(stage: Stage) -> dict[str, Any]:
            return {**stage.plan.as_json(), "overrides": self._overrides(stage)}

        return record(self.training) | {
            "fits": self.fits,
            "sampling_memory_bytes": round(self.sampling_memory),
            "autoencoder": self.autoencoder and record(self.autoencoder),
        }

    def __str__(self) -> str:
        def words(stage: Stage) -> str:
            if stage.plan.fits:
                return str(stage.plan)
            return f"{stage.plan} {advice(stage.config, self._planner)}"

        first = [f"The autoencoder, on {words(self.autoencoder)}\n"] if self.autoencoder else []
        verdict = "fits" if self._samples else "does not fit"
        sampling = f"Sampling needs {self.sampling_memory / GIB:.2f} GiB, which {verdict}."
        return "\n".join([*first, f"Training, on {words(self.training)}", sampling])
