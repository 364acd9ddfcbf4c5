"""Propose a single model: its grid, its space and its network."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unet3d.checks.audit.result import Audit
from unet3d.config.schema import Config, DataConfig
from unet3d.config.user_keys import is_within
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.data import CLINICAL_VOXELS, CPU_VOXELS, propose_data
from unet3d.jobs.propose.proposer import Proposer
from unet3d.jobs.propose.request import Budget

if TYPE_CHECKING:
    from unet3d.jobs.propose.sizing import Proposal

_NETWORK = {"model._target_", "model.block_out_channels", "model.down_block_types"}


def propose_grid(
    data: DataConfig,
    profiles: Mapping[str, Profile],
    gpu_gib: float | None,
    asked: Mapping[str, Any] = {},
) -> DataConfig:
    """Keep the scans' own spacing, or make it coarser until some strategy fits the card."""
    if gpu_gib is None:
        return propose_data(data, profiles, CPU_VOXELS)
    from unet3d.kinds.single.strategies import first_that_fits

    proposed = propose_data(data, profiles, CLINICAL_VOXELS)
    while (voxels := math.prod(proposed.shape)) > CPU_VOXELS:
        if first_that_fits(proposed, proposed.spacing or (), len(profiles), gpu_gib, asked):
            break
        proposed = propose_data(data, profiles, voxels // 4)
    return proposed


class SingleProposer(Proposer):
    def grid(self, data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
        shaping = {key: value for key, value in self.asked.items() if not is_within(key, ["model"])}
        return propose_grid(data, profiles, self.request.budget.gpu_gib, shaping)

    def proposal(self) -> "Proposal":
        return self.one_model(self.audit, self.request.config, self.asked, self.request.budget)

    def one_model(
        self, audit: Audit, given: Config, asked: Mapping[str, Any], budget: Budget
    ) -> "Proposal":
        """Propose a network for the audit's grid, which may be that of one part of a model."""
        from unet3d.jobs.propose.sizing import count_weights, with_length
        from unet3d.kinds.single.strategies import choose_strategy, with_warps

        data, patients = audit.trainable_data, audit.training_patients
        config, reason = replace(given, data=data), f"{given.space.name} space: as given"
        if not (self.request.experiment or given.train.init_from or asked.keys() & _NETWORK):
            config, reason = choose_strategy(data, audit.spacing, patients, budget.gpu_gib, asked)
        sized = with_length(with_warps(config, patients), audit, asked, budget)
        notes = [
            f"{reason}.",
            f"The network has {count_weights(sized.config) / 1e6:.3g} M weights.",
        ]
        if audit.survey.errors:
            notes.append("It leaves out the cases with errors.")
        return replace(sized, notes=[*notes, *sized.notes])
