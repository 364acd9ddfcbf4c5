"""The sentence that opens a report: whether the samples can be used, and what to do next."""

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.verdicts import BY_CHANCE, Verdict

# The first of these that a report has found decides the next step.
_NEXT_STEPS = {
    "wrong-window": "train again with the window that `unet3d audit` proposes",
    "stop-copying": "train on more scans",
    "overfitting": "train on more scans",
    "stop-no-gain": "try a larger model, or more scans",
    "undertrained": "train for longer",
    "go-on": "train for longer",
}


def _difference(found: Measurements) -> str | None:
    """Name the plainest way in which the samples differ from real scans, if there is one."""
    if found.classifier and found.classifier.tells_apart:
        accuracy = found.classifier.accuracy.value
        return f"a classifier is right about {accuracy:.0%} of patches, where chance is 50%"
    for kind, metrics in (
        ("fidelity metrics", found.fidelity),
        ("standard figures", found.standard.metrics),
    ):
        if (beyond := sum(each.beyond_baseline for each in metrics.values())) > BY_CHANCE:
            return f"{beyond} of {len(metrics)} {kind} are worse than among real scans"
    return None


def conclusion(found: Measurements, with_names: bool = True) -> Verdict:
    codes = {verdict.code for verdict in found.verdicts()}
    step = next((text for code, text in _NEXT_STEPS.items() if code in codes), "improve the model")
    patients, samples = found.patients, len(found.evaluated.synthetic)
    counts = f"{patients} patient{'s' * (patients != 1)} and {samples} sample{'s' * (samples != 1)}"
    needed = f"at least {FEWEST_PATIENTS} of each"

    if "memorising" in codes:
        cause = "some copy known patients"
        if with_names and (sure := found.copies.sure):
            others = f", and {len(sure) - 1} more are copies" if len(sure) > 1 else ""
            cause = f"{sure[0].name} is a copy of {sure[0].nearest}{others}"
        text = f"Do not use or share these samples as synthetic data, since {cause}"
        return Verdict("copies", f"{text}: train on more scans, or for fewer steps.")
    if missing := found.missing_tissues:
        text = (
            f"These samples cannot be used, since they lack {' as well as '.join(missing)}: {step}"
        )
        if not found.has_enough:
            text += f", and judge the rest with {needed}, since {counts} are too few"
        return Verdict("unusable", f"{text}.")
    if not found.has_enough:
        text = f"It cannot be said whether these samples can be used, since {counts} are too few"
        return Verdict("too-few", f"{text}: evaluate with {needed}.")
    if "little-variety" in codes:
        text = (
            "These samples cannot stand for a cohort, since they are more alike than patients are"
        )
        return Verdict("unusable", f"{text}: sample with less guidance, or {step}.")
    if difference := _difference(found):
        return Verdict(
            "distinguishable",
            f"These samples cannot stand in for real scans, since {difference}: {step}, or find "
            "out with `unet3d utility` whether they help a segmenter all the same.",
        )
    return Verdict(
        "undistinguished",
        f"With {counts}, no test here tells the samples from real scans, so they are worth trying: "
        "check them with `unet3d reading`, and on your own task, before you rely on them.",
    )
