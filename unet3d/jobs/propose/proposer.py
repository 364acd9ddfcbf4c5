"""Audit a cohort, and fit a config to it. Each kind of model fills in its grid and its network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from unet3d.checks.audit.result import Audit, GridFitter, run_audit
from unet3d.config.files import choices
from unet3d.config.schema import DataConfig
from unet3d.config.user_keys import is_within, user_keys_of
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.data import SPACING_TOLERANCE, listed, propose_scale, propose_window
from unet3d.jobs.propose.experiment_file import experiment_yaml
from unet3d.jobs.propose.request import Request, case_needs
from unet3d.model_kind import all_kinds
from unet3d.runtime.console import say

if TYPE_CHECKING:  # It takes seconds to import, and an audit alone has no use for it.
    from unet3d.jobs.propose.sizing import Proposal

# With any of these, the grid and the window are already settled.
_PRESETS = {"experiment", "data", "train.init_from"}


class Proposer(ABC):
    fits_scale = True
    adds_labels = False  # Though the user did not ask for them.
    spacing_tolerance: float | None = SPACING_TOLERANCE  # None keeps the recipe's.

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def grid(self, data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
        """Return `data` with a shape and a spacing that suit these scans."""

    @abstractmethod
    def proposal(self) -> "Proposal":
        """Choose the network and the length of its training."""

    @classmethod
    def with_any_labels(cls, request: Request) -> Self:
        """Propose a model that draws labels, if the scans have some and the user has not chosen."""
        config = request.config
        has_condition = request.asked().keys() & {"condition.name", "condition._target_"}
        is_settled = request.experiment or config.train.init_from or has_condition
        if request.writes and not is_settled and any(c.mask for c in listed(config.data).cases):
            labelled = cls(replace(request, overrides=[*request.overrides, "condition=joint"]))
            if any(any(case.label_values) for case in labelled.audit.survey.cached.values()):
                labelled.adds_labels = True
                return labelled
        return cls(request)

    @cached_property
    def asked(self) -> dict[str, Any]:
        """The keys that the user set, which the proposal keeps."""
        return self.request.asked()

    @cached_property
    def audit(self) -> Audit:
        """Read the scans, and fit to them whichever settings of `data` the user left open."""
        request, config = self.request, self.request.config
        data, typed, fitters = config.data, request.typed_keys, list[GridFitter]()
        if not typed & {*_PRESETS, "data.shape", "data.spacing"}:
            if self.spacing_tolerance is not None and "data.spacing_tolerance" not in typed:
                data = replace(data, spacing_tolerance=self.spacing_tolerance)
            fitters.append(self.grid)
        if not typed & {*_PRESETS, "data.window"} and not config.space.autoencoder:
            fitters.append(propose_window)
        chosen = user_keys_of(request.overrides, request.config_dir).keys
        inherits = config.train.init_from or config.space.autoencoder
        has_scale = inherits or any(is_within(key, ["data.intensity"]) for key in chosen)
        fit_scale = propose_scale if self.fits_scale and request.writes and not has_scale else None
        return run_audit(data, config.split_seed, fitters, fit_scale, **case_needs(config))

    def experiment_file(self, proposal: "Proposal") -> str:
        request, card = self.request, self.request.budget.card
        recipe = request.task or request.usual_recipe
        if request.experiment in choices("experiment"):
            recipe = str(request.experiment)
        machine = f"{card.processes} x {card.name}" if card else "a CPU. For a card, pass --gpu"
        strategy, *others = proposal.notes
        remarks = [f"It is sized for {machine}.", f"It trains in {strategy}", *others]
        given = request.overrides, request.config_dir
        return experiment_yaml(recipe, proposal.config, *given, remarks)


def proposer_for(request: Request) -> Proposer:
    proposer = next(filter(None, (kind.propose(request) for kind in all_kinds())))
    if proposer.adds_labels:
        say("The scans have masks, so the model draws labels too. For none, add condition=none.")
    return proposer
