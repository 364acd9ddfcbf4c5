"""Plan a lesion model: the box around each scan's lesions, the network's blocks and the patches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from unet3d.checks.audit.fingerprint import column
from unet3d.checks.audit.result import Audit
from unet3d.config.schema import DataConfig
from unet3d.kinds.lesions.measures import reach_of, rim_for
from unet3d.data.preparation.profile import Profile
from unet3d.structs import Finding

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
