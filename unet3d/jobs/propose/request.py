"""What the user asks of `unet3d audit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unet3d.checks.planner.targets import Target
from unet3d.config.files import choices
from unet3d.config.keys import as_keys, key_of
from unet3d.config.load import load_config
from unet3d.config.schema import Config
from unet3d.config.user_keys import is_within, user_keys_of
from unet3d.jobs.propose.data import propose_modality
from unet3d.model_kind import kind_of
from unet3d.runtime.errors import InputError
from unet3d.runtime.limits import require_holdable
from unet3d.runtime.memory import GIB


@dataclass(frozen=True)
class Budget:
    card: Target | None  # None is this machine's CPU.
    is_here: bool  # Whether the run will be on this machine, so that its steps can be timed.
    seconds: float | None

    @property
    def processes(self) -> int:
        return self.card.processes if self.card else 1

    @property
    def gpu_gib(self) -> float | None:
        return None if self.card is None else self.card.memory / GIB


def case_needs(config: Config) -> dict[str, Any]:
    """Return what the config's condition reads of each case."""
    if config.condition.class_name is None and config.condition.name == "none":
        return {}  # Blueprints take seconds to import.
    return kind_of(config).blueprint(config)(config).case_needs()


@dataclass(frozen=True)
class Request:
    root: Path
    overrides: Sequence[str]
    config_dir: Path | None
    flags: Mapping[str, Any]  # Those that kinds of model add, where they are given.
    writes: bool  # Whether it wants a config, and not only the audit.
    budget: Budget
    task: str | None = None  # A packaged experiment to start from, unless the user names one.

    @property
    def typed_keys(self) -> set[str]:
        return set(map(key_of, self.overrides))

    @property
    def experiment(self) -> str | None:
        """The one that the user names."""
        named = [each for each in self.overrides if each.startswith("experiment=")]
        return named[-1].removeprefix("experiment=") if named else None

    @property
    def usual_recipe(self) -> str:
        return "quick" if self.budget.card is None else "full"

    @cached_property
    def config(self) -> Config:
        """The config that the scans are read with, and that a proposal starts from."""
        start = self.task or (self.usual_recipe if self.writes else None)
        first = [f"experiment={start}"] if start and not self.experiment else []
        config = load_config([*first, *self.overrides], self.config_dir)
        require_holdable("data.shape", config.data.shape)
        data = replace(config.data, root=str(self.root.absolute()), phantoms=0)
        is_settled = self.typed_keys & {"experiment", "data.modality", "train.init_from"}
        if data.modality == "ct" and not is_settled:
            data = propose_modality(data, case_needs(config).get("reads", {}))
        return replace(config, data=data)

    def asked(self, *further: str) -> dict[str, Any]:
        """Return the keys that the user set, except those of `data` that the audit itself keeps."""
        # A packaged experiment is only a starting point, whose lengths may be changed.
        packaged = [f"experiment={name}" for name in choices("experiment")]
        overrides = [each for each in self.overrides if each not in packaged]
        chosen = user_keys_of([*overrides, *further], self.config_dir)
        asked = {
            key: value
            for key, value in as_keys(self.config).items()
            if key in chosen
            and (not is_within(key, ["data"]) or is_within(key, ["data.augment", "data.patch"]))
        }
        if self.budget.seconds and (clocks := [key for key in asked if key.endswith(".minutes")]):
            raise InputError(f"{min(clocks)} is set, and so is --minutes or --hours. Keep one.")
        return asked
