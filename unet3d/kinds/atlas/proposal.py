"""Propose an atlas where a trial registration shows one anatomy, with stages if it needs any."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from unet3d.checks.audit.result import Audit, Exhibit
from unet3d.config.load import load_config
from unet3d.config.schema import Config, DataConfig
from unet3d.config.user_keys import is_within
from unet3d.data.geometry.grid import centred_affine
from unet3d.data.layouts.manifest import number_columns
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.data import listed, propose_data
from unet3d.jobs.propose.request import Budget, Request
from unet3d.kinds.atlas.limits import FEWEST_PATIENTS, atlas_obstacles, require_enough
from unet3d.kinds.cascade.grids import BASE_VOXELS_ON_A_CARD, choose_factors
from unet3d.kinds.cascade.parts import combined
from unet3d.kinds.cascade.proposal import STRATEGY, CascadeProposer, refuse_impossible_cascade
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.structs import Finding, Vocabulary, Volume

if TYPE_CHECKING:  # They take seconds to import.
    from unet3d.jobs.propose.sizing import Proposal
    from unet3d.kinds.atlas.trial import TrialFit

_RECIPE, _RECIPE_FOR_CARDS = "atlas-quick", "atlas"
_MOST_PATIENTS = 150  # It has been compared with a cascade up to about here.
_FIT_SECONDS_A_VOXEL = 1e-5  # Of each scan, on one core.
_FIT_SHARE = 0.4  # Of the time, at most, or else the audit does not choose an atlas.
_IDENTIFIER = re.compile(
    r"((case|study|exam|series|scan|hospital|record|u)id|\b(id|no|nr|number|index|mrn|accession|code|zip|fold|date|year|dob|yob))$|birth|^unnamed"
)
_LEAST_IDENTIFIER = 1900  # Whole numbers from here on are years, dates or serial numbers.


def is_measurement(heading: str, values: list[float]) -> bool:
    """An export holds each number's range, so nothing that identifies a patient is taken."""
    words = " ".join(re.findall(r"[^\W_]+", heading.casefold()))
    is_whole = all(value.is_integer() for value in values)
    counts_rows = sorted(values) == [min(values) + row for row in range(len(values))]
    is_serial = is_whole and (max(values) >= _LEAST_IDENTIFIER or (counts_rows and min(values) < 2))
    is_identifier = is_serial or _IDENTIFIER.search(words)
    return len(set(values)) > 1 and words not in ("", "body") and not is_identifier


class AtlasProposer(CascadeProposer):
    base_share_on_a_cpu = 0.5
    base_voxels = BASE_VOXELS_ON_A_CARD  # Its network sees patches, so a CPU can take as many.

    def grid(self, data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
        if self.request.flags.get("cascade") is False:
            return propose_data(data, profiles, self.base_voxels)
        return super().grid(data, profiles)

    def factors(self) -> list[list[int]]:
        if self.request.experiment or "cascade.factors" in self.asked:
            return self.request.config.cascade.factors
        if self.request.flags.get("cascade") is False:
            return []
        shape, spacing = self.survey.data.shape, self.survey.spacing
        stages = choose_factors(shape, spacing, self.base_voxels)
        # The labels are drawn on the atlas's grid, so it halves no more axes than it must.
        for axis in np.argsort(np.multiply(spacing, combined(stages)))[::-1] if stages else ():
            if 2 * math.prod(shape) / math.prod(combined(stages)) <= self.base_voxels:
                stages[0][axis] = 1
        return stages

    @cached_property
    def survey(self) -> Audit:
        """The audit, before the trial registration."""
        return super().audit

    @cached_property
    def trial(self) -> "TrialFit":
        import torch

        from unet3d.kinds.atlas.cases import CaseReader
        from unet3d.kinds.atlas.trial import trial_fit
        from unet3d.kinds.atlas.warps import Domain

        audit, (depth, height, width) = self.survey, self.survey.spacing
        reader = CaseReader(audit.settings.scale, Vocabulary(), torch.device("cpu"))
        domain = Domain(audit.settings.shape, (depth, height, width))
        return trial_fit(list(audit.survey.cached.values()), domain, reader)

    @cached_property
    def audit(self) -> Audit:
        if (audit := self.survey).training_patients < FEWEST_PATIENTS:
            return audit
        trial = self.trial
        fix = "Check that it shows the same region, the same way up. If not, leave it out"
        findings = [
            Finding(
                "poor-fit",
                name,
                f"fits the cohort's template badly (likeness {trial.likeness[name]:.2f}, where "
                f"{trial.median:.2f} is usual)",
                fix,
                fatal=False,
            )
            for name in trial.poor_fits
        ]
        voxels = audit.settings.scale.denormalise(trial.template[0].clamp(-1, 1).numpy())
        template = Volume(voxels, centred_affine(trial.domain.shape, trial.domain.spacing))
        text = (
            f"The mean of the scans after a quick registration on a coarse grid. {trial.verdict} "
            f"Scans that fit it badly: {', '.join(trial.poor_fits) or 'none'}."
        )
        exhibits = [Exhibit("The template", text, template)]
        return replace(audit, findings=[*audit.findings, *findings], exhibits=exhibits)

    def _fit_seconds(self) -> float:
        voxels = min(math.prod(self.survey.data.shape), self.base_voxels)
        return _FIT_SECONDS_A_VOXEL * voxels * len(self.survey.survey.cached)

    def objection(self) -> str | None:
        """Say why another kind of model suits these scans better, if one does."""
        patients, seconds = self.survey.training_patients, self.request.budget.seconds
        if patients < FEWEST_PATIENTS:
            return f"It needs {FEWEST_PATIENTS} training patients, and there are {patients}."
        if patients > _MOST_PATIENTS:
            return (
                f"It is measured to win only up to {_MOST_PATIENTS} patients. To try, add --atlas."
            )
        if seconds and (least := self._fit_seconds() / _FIT_SHARE) > seconds:
            return f"Its fit would take too long. It needs --minutes {math.ceil(least / 60)}."
        return None if self.trial.shares_anatomy else self.trial.verdict

    def one_model(
        self, audit: Audit, given: Config, asked: Mapping[str, Any], budget: Budget
    ) -> "Proposal":
        from unet3d.jobs.propose.sizing import count_weights, with_length

        config, fit = replace(given, data=audit.trainable_data), 0.0
        if budget.card and not (self.request.experiment or given.train.init_from):
            ready = load_config([f"experiment={_RECIPE_FOR_CARDS}"])
            data = replace(config.data, patch=ready.data.patch)
            config = replace(config, data=data, model=ready.model, train=ready.train)
        if budget.seconds and not budget.is_here:  # The planner counts only the network's work.
            fit = min(self._fit_seconds(), _FIT_SHARE * budget.seconds)
            budget = replace(budget, seconds=budget.seconds - fit)
        sized = with_length(config, audit, asked, budget)
        notes = [
            f"voxel space, guided by an atlas. {self.trial.verdict}",
            f"The network has {count_weights(sized.config) / 1e6:.3g} M weights.",
        ]
        if numbers := config.atlas.numbers:
            notes.append(f"Samples can be steered by {', '.join(numbers)} (atlas.numbers).")
        if audit.survey.errors:
            notes.append("It leaves out the cases with errors.")
        return replace(
            sized, notes=[*notes, *sized.notes], seconds=sized.seconds and sized.seconds + fit
        )

    def proposal(self) -> "Proposal":
        require_enough(self.survey.training_patients)
        return super().proposal()


def _starting_from_atlas(request: Request) -> Request:
    """Return the request with the atlas's recipe, and any measurements that a manifest holds."""
    overrides = list(request.overrides)
    is_settled = request.config.atlas.numbers or request.config.train.init_from
    if request.root.suffix.lower() in (".csv", ".tsv", ".txt") and not is_settled:
        columns = number_columns(request.root)
        names = [name for name, values in columns.items() if is_measurement(name, values)]
        if names and "atlas.numbers" not in request.typed_keys:
            quoted = json.dumps(names, ensure_ascii=False).replace("${", "\\${")
            overrides.append(f"atlas.numbers={quoted}")
    return replace(request, overrides=overrides, task=_RECIPE)


def atlas_proposer(request: Request) -> AtlasProposer | None:
    flags, typed = request.flags, request.typed_keys
    if flags.keys() - {"atlas", "cascade"}:  # They ask for another kind of model.
        return None
    if flags.get("atlas") or any(is_within(key, ["atlas"]) for key in typed - {"atlas.enabled"}):
        request = replace(request, task=_RECIPE)
    config = request.config
    obstacles = list(atlas_obstacles(config))
    if flags.get("atlas") is False:
        if config.atlas.enabled:
            raise InputError("--no-atlas is given, and the config asks for an atlas. Keep one.")
        return None
    if flags.get("atlas") or config.atlas.enabled:
        if obstacles:
            raise InputError(" ".join(obstacles))
        if not config.atlas.enabled:
            raise InputError("--atlas has its own recipe. Leave experiment and atlas.enabled out.")
        if config.cascade.factors and (request.experiment or config.train.init_from):
            refuse_impossible_cascade(request)
        return AtlasProposer.with_any_labels(_starting_from_atlas(request))

    chosen = (*STRATEGY, "atlas", "cascade", "diffusion", "loss", "train.init_from")
    is_open = not (obstacles or flags or any(is_within(key, chosen) for key in typed))
    if not (is_open and request.writes):
        return None
    if len(listed(config.data).cases) < FEWEST_PATIENTS:  # This spares reading them on its grid.
        say(f"No atlas: It needs {FEWEST_PATIENTS} training patients.")
        return None
    proposer = AtlasProposer.with_any_labels(_starting_from_atlas(request))
    if objection := proposer.objection():
        say(f"No atlas: {objection}")
        return None
    return proposer
