"""What to do next about a set of samples. Each step is one that this user can take."""

from collections.abc import Iterator

import numpy as np

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS

# The first of these that a report has found decides how to get a better model.
_TRAINING = {
    "wrong-window": "Train again with the window that `unet3d audit` proposes.",
    "stop-copying": "Train on more scans, since this model began to copy its own.",
    "overfitting": "Train on more scans, since this model has learnt its own too closely.",
    "stop-no-gain": "Train on more scans, or a larger model. More steps have stopped helping.",
    "undertrained": "Train for longer, since the model is undertrained.",
    "go-on": "Train for longer, since the samples were still improving.",
}


def _better_model(found: Measurements) -> str:
    codes = {verdict.code for verdict in found.verdicts()}
    if step := next((text for code, text in _TRAINING.items() if code in codes), None):
        return step
    if "model" in found.evaluated.settings:
        return "For better samples, train on more scans or for longer."
    return (
        "Check that the samples were framed and scaled as the real scans are. If so, they need a "
        "better generator."
    )


def _more_variety(found: Measurements) -> str:
    sampled = found.evaluated.settings.get("samples", {})
    for key in ("guidance", "autoguidance"):
        # A setting in which the samples differ is a list, and an older record has None.
        if (most := max(each or 1 for each in np.ravel(sampled.get(key)))) > 1:
            return f"Sample again with `--{key}` below {most:g}, which gives more variety."
    return _better_model(found)


def _more_to_judge(found: Measurements) -> Iterator[str]:
    if len(found.evaluated.synthetic) < FEWEST_PATIENTS:
        how = "in the folder" if found.evaluated.files is not None else "by `--count`"
        yield f"Evaluate again with {FEWEST_PATIENTS} samples or more, {how}."
    if found.patients < FEWEST_PATIENTS:
        yield (
            f"Judge a folder of samples against {FEWEST_PATIENTS} patients or more, with "
            "`unet3d evaluate --real DIR --synthetic DIR`."
        )


def next_steps(found: Measurements, conclusion: str, held_back: int) -> Iterator[str]:
    """`conclusion` is its code, and `held_back` counts the folder's files that must not be sent."""
    if conclusion == "copies" and held_back:
        yield "Take the files that must not be sent out of the folder, and evaluate it again."
        yield "If the generator drew the copies itself, train it on more scans or for fewer steps."
        return
    if conclusion == "copies":
        yield "Train on more scans, or for fewer steps. Until then, the model is patient data."
        return
    if found.missing_tissues or conclusion == "distinguishable":
        yield _better_model(found)
    elif conclusion == "unusable":
        yield _more_variety(found)
    yield from _more_to_judge(found)
    if conclusion == "undistinguished" and found.has_hint:
        yield "Evaluate more samples against more patients, to settle whether they differ."
    elif conclusion == "undistinguished":
        yield "Let a radiologist try to tell them from real scans, with `unet3d reading`."
    if found.label_fit and found.label_fit.misplaced:
        yield "Do not train a segmenter on the labels that do not fit."
    elif found.anatomy and conclusion in ("distinguishable", "undistinguished"):
        yield "Find out whether they help a segmenter, with `unet3d utility`. Imperfect ones can."
    if held_back:
        yield "Before you send the folder, take out the files that must not be sent."
