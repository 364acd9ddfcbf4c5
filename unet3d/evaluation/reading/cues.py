"""Trivial differences between the two sides of a study, which give answers away without anatomy."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from unet3d.evaluation.metrics.statistics import rounded
from unet3d.structs import Modality

_LEAST_AUC = 0.85
_SURPRISE = 0.01
_AIR_BAND = 100  # Above the value of air, in HU or RU.
_RANGE = "If the model's window is narrower than the study's, give --run or --window."
_FRAMING = "If the real scans are framed in another way than the model's, give --run."
_TELL = "Tell the readers to ignore it, and report it with the result."
_FIXES = {
    "lowest value": _RANGE,
    "highest value": _RANGE,
    "percentage of voxels at the highest value": _RANGE,
    "step between the values that occur": "Store both sides at full precision.",
    "noise in the air": _TELL,
    "percentage of the air that is perfectly flat": _TELL,
    "percentage of the volume that the body fills": _FRAMING,
    "percentage of empty slices": _FRAMING,
}


def cues_of(volume: np.ndarray, modality: Modality) -> dict[str, float]:
    values, counts = np.unique(volume, return_counts=True)
    is_air = volume < max(modality.air, values[0]) + _AIR_BAND
    steps = np.abs(np.diff(volume.astype(np.float32), axis=2))[is_air[..., 1:] & is_air[..., :-1]]
    noise, flat = (steps.mean(), np.mean(steps == 0)) if steps.size else (0, 0)
    is_body = volume > modality.body_above
    empty = [(~is_body.any(axis=others)).mean() for others in ((1, 2), (0, 2), (0, 1))]
    # On a small grid, rare values are far apart anyway.
    common = values[np.sort(np.argsort(counts)[-50:])]
    return {
        "lowest value": values[0],
        "highest value": values[-1],
        "percentage of voxels at the highest value": 100 * counts[-1] / volume.size,
        "step between the values that occur": np.diff(common).min() if len(common) > 1 else 0,
        "noise in the air": noise,
        "percentage of the air that is perfectly flat": 100 * flat,
        "percentage of the volume that the body fills": 100 * is_body.mean(),
        "percentage of empty slices": 100 * np.mean(empty),
    }


def telling_cues(
    real: Sequence[Mapping[str, float]], synthetic: Sequence[Mapping[str, float]]
) -> list[str]:
    """Describe each cue that alone would sort the volumes nearly right."""
    found = []
    for name, fix in _FIXES.items():
        first, second = ([float(cues[name]) for cues in side] for side in (real, synthetic))
        test = stats.mannwhitneyu(first, second)
        auc = test.statistic / (len(first) * len(second))
        if max(auc, 1 - auc) >= _LEAST_AUC and test.pvalue < _SURPRISE:
            found.append(
                f"The {name} gives the answer away (AUC {max(auc, 1 - auc):.2f}): its median is "
                f"{rounded(float(np.median(first)))} in real scans, and "
                f"{rounded(float(np.median(second)))} in samples. {fix}"
            )
    return found
