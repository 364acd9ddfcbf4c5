"""From each segmenter's Dice on each test patient, to a table and a verdict."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from unet3d.evaluation.metrics.statistics import Estimate, crossed_mean
from unet3d.evaluation.report.report import Section, Table

BASELINE, CEILING = "classic augmentation", "all labels"
COPY_PASTE, TRANSFER, SAMPLES = "copy-paste", "label transfer", "samples"
LEAST_HEADROOM = 5  # In Dice points. With less, a gain could hardly be told from chance.

Scores = Mapping[str, np.ndarray]  # Each arm's Dice, as (seed, patient).


def has_headroom(scores: Scores) -> bool:
    return bool(scores[CEILING].mean() - scores[BASELINE].mean() >= LEAST_HEADROOM)


def _points(gain: Estimate) -> str:
    return f"{gain.value:+.1f} ({gain.low:+.1f} to {gain.high:+.1f})"


def _against(scores: Scores, other: str) -> str:
    gain = crossed_mean(scores[SAMPLES] - scores[other])
    verdict = "are not shown to differ from"
    if gain.low > 0 or gain.high < 0:
        verdict = "are better than" if gain.low > 0 else "are worse than"
    return f"The samples {verdict} {other}: {_points(gain)} Dice points."


def utility_section(scores: Scores) -> Section:
    gains = {arm: crossed_mean(each - scores[BASELINE]) for arm, each in scores.items()}
    del gains[BASELINE]
    rows = [
        [
            arm.capitalize(),
            f"{each.mean():.1f}",
            ", ".join(f"{value:.1f}" for value in each.mean(axis=1)),
            _points(gains[arm]) if arm in gains else "",
        ]
        for arm, each in scores.items()
    ]
    seeds, patients = scores[BASELINE].shape
    findings = [f"The 95% intervals are paired, over {patients} test patients and {seeds} seeds."]
    if CEILING not in scores:
        findings.append("Without --ceiling, nothing shows that more cases could help at all.")
    elif not has_headroom(scores):
        findings.append(
            f"All the real labels add less than {LEAST_HEADROOM} Dice points, so samples have "
            "little room to help. Use fewer labelled scans, more --steps or a harder task. To try "
            "the samples all the same, leave --ceiling out."
        )
    if SAMPLES in scores:
        rivals = [arm for arm in (BASELINE, COPY_PASTE, TRANSFER) if arm in scores]
        findings += [_against(scores, rival) for rival in rivals]
    table = Table(["Trained with", "Dice", "By seed", "Gain"], rows, is_summary=True)
    record = {"gains": {arm: asdict(gain) for arm, gain in gains.items()}}
    return Section("Utility", findings, tables=[table], record=record)
