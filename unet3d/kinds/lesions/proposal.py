"""Propose a lesion model: the box around each scan's lesions, its blocks and its patches."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from unet3d.checks.audit.fingerprint import column
from unet3d.checks.audit.result import Audit
from unet3d.config.schema import DataConfig
from unet3d.data.findings import show_shape
from unet3d.data.preparation.profile import Profile
from unet3d.jobs.propose.proposer import Proposer
from unet3d.jobs.propose.request import Request
from unet3d.kinds.lesions.measures import reach_of, rim_for
from unet3d.runtime.errors import InputError
from unet3d.structs import Finding

if TYPE_CHECKING:
    from unet3d.jobs.propose.sizing import Proposal

_PATCH_BLOCKS = 8
_LARGEST_BLOCK = 4


def choose_block(spacing: Sequence[float]) -> list[int]:
    """Return the voxels in a block of the network's coarse level, which is about a cube in mm."""
    halvings = np.log2(np.divide(spacing, min(spacing))).round()
    return np.maximum(_LARGEST_BLOCK / 2**halvings, 1).astype(int).tolist()


def propose_lesion_grid(data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
    """Keep the scans' spacing, in a box that holds each one's lesions and their surroundings."""
    spacings = column(profiles, "spacing")
    spacing = np.median(spacings, axis=0).round(4).tolist()
    finest = np.maximum(spacings, np.multiply(spacing, 1 - data.spacing_tolerance))
    widest = (column(profiles, "field_of_view") / np.minimum(finest, spacing)).max(axis=0)
    block = choose_block(spacing)
    blocks = np.ceil((widest + 2 * np.array(reach_of(rim_for(spacing)))) / block).astype(int)
    return replace(data, shape=(blocks * block).tolist(), spacing=spacing)


def choose_patch(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    sides = zip(shape, block, strict=True)
    return [side * min(max(size // side, 1), _PATCH_BLOCKS) for size, side in sides]


def without_healthy_scans(audit: Audit, label: str) -> Audit:
    """A scan with no lesion to crop to is left out of training, and is no error."""

    def excused(finding: Finding) -> Finding:
        if finding.code not in ("no-crop", "no-structure"):
            return finding
        fix = "The model does not train on it, but can insert into it"
        return replace(finding, found=f"has no {label}", fix=fix, fatal=False)

    findings = [excused(each) for each in audit.survey.findings]
    if findings == audit.survey.findings or not audit.survey.cached:
        return audit
    return replace(
        audit,
        data=replace(audit.data, on_error="skip"),
        survey=replace(audit.survey, findings=findings),
        findings=sorted(map(excused, audit.findings), key=lambda each: not each.fatal),
    )


def inserting(request: Request) -> Request:
    """Return the request with the recipe and the keys that `--insert LABEL` stands for."""
    label = json.dumps(request.flags["insert"], ensure_ascii=False).replace("${", "\\${")
    overrides = [*request.overrides, f"data.crop={label}", f"data.labels=[{label}]"]
    request = replace(request, task="lesions", overrides=overrides)
    if request.config.condition.name != "lesion" or request.config.trains_autoencoder:
        raise InputError("--insert has its own recipe. Leave experiment and condition out.")
    if others := [name for name, value in request.flags.items() if value and name != "insert"]:
        raise InputError(f"--insert and --{others[0]} ask for two kinds of model. Keep one.")
    return request


class LesionProposer(Proposer):
    spacing_tolerance = None

    def grid(self, data: DataConfig, profiles: Mapping[str, Profile]) -> DataConfig:
        return propose_lesion_grid(data, profiles)

    @cached_property
    def audit(self) -> Audit:
        label = self.request.flags.get("insert")
        return without_healthy_scans(super().audit, label) if label else super().audit

    def proposal(self) -> "Proposal":
        from unet3d.jobs.propose.sizing import with_length

        audit, given = self.audit, self.request.config
        block = choose_block(audit.spacing)
        if given.train.init_from or "model.factors" in self.asked:
            block = given.model.options["factors"]
        data = replace(audit.trainable_data, patch=choose_patch(audit.data.shape, block))
        model = replace(given.model, options=given.model.options | {"factors": block})
        config = replace(given, data=data, model=model)
        sized = with_length(config, audit, self.asked, self.request.budget)
        patch = show_shape(sized.config.data.patch or ())
        return replace(
            sized, notes=[f"patches of {patch} voxels around the lesions.", *sized.notes]
        )
