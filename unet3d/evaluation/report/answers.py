"""The three answers that open a report on samples."""

from unet3d.evaluation.advice import next_steps
from unet3d.evaluation.conclusion import conclusion
from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.difference import FALSE_ALARMS
from unet3d.evaluation.report.report import GOOD_ENOUGH, MAY_SHARE, WHAT_NEXT, Answer, Tone
from unet3d.runtime.wording import counted

_HEADLINES: dict[str, tuple[str, Tone]] = {
    "copies": ("Not while they hold copies", "bad"),
    "unusable": ("No", "bad"),
    "too-few": ("It cannot be said yet", "unsure"),
    "distinguishable": ("Not in place of real scans", "unsure"),
    "undistinguished": ("They are worth trying", "good"),
}


def _may_share(found: Measurements, shareable: bool) -> Answer:
    files, copies, held = found.evaluated.files, found.copies, found.held_back
    if files is not None and (held or copies.has_copies):
        lines = [
            f"Do not send this folder: {len(held)} of its {len(files)} files may show a patient."
        ]
        if held and not shareable:
            # A sample's own file says more than a picture of it does.
            name = next((match.name for match in copies.matches if match.name in held), min(held))
            lines.append(f"One is {name}, which {held[name]}.")
        if copies.flagged and not copies.has_copies:
            lines.append("Chance alone flags that many samples, so they need not be copies.")
        return Answer(MAY_SHARE, "No" if copies.has_copies else "Not all of them", lines, "bad")
    if copies.has_copies:
        return Answer(MAY_SHARE, "No", ["The model copies patients whom it learnt from."], "bad")
    if files is None and not all(each.origin.may_be_shown for each in found.evaluated.synthetic):
        text = "They were made from patients' contours or scans, and so count as patient data."
        return Answer(MAY_SHARE, "No", [text], "bad")
    known, is_whole = counted(found.patients, "known patient"), copies.screen.real.is_complete
    lines = [f"A search for copies of the {known} found none. That is no guarantee of privacy."]
    if copies.flagged:
        lines[0] = (
            f"A search for copies of the {known} flagged {len(copies.flagged)}, which chance "
            "explains. That is no guarantee of privacy."
        )
    if files is None:
        lines.append("These were drawn only to be judged. `unet3d sample` withholds any it flags.")
    else:
        lines.append(f"Nothing speaks against sending any of the folder's {len(files)} files.")
    if not (is_whole and copies.screen.calibration.unseen):
        cause = "it had under three patients" if is_whole else "some of the model's scans are gone"
        lines[-1] = f"It may well have missed one, since {cause}."
        return Answer(MAY_SHARE, "It cannot be said", lines, "unsure")
    return Answer(MAY_SHARE, "Yes, no copy was found", lines, "good")


def _good_enough(found: Measurements, shareable: bool) -> Answer:
    verdict = conclusion(found, not shareable)
    (headline, tone), lines = _HEADLINES[verdict.code], [verdict.text]
    if verdict.code == "distinguishable":
        lines[0] += f" New real scans are judged so in at most {FALSE_ALARMS:.0%} of evaluations."
    elif verdict.code == "undistinguished" and found.has_hint:
        headline, tone = "Perhaps", "unsure"
    if verdict.code == "copies":  # Copies do well in every figure.
        return Answer(GOOD_ENOUGH, headline, lines, tone)
    if found.label_fit:
        lines.append(str(found.label_fit))
        if found.label_fit.misplaced and tone == "good":
            headline, tone = "As images, but not with their labels", "unsure"
    if found.scores:
        lines.append(
            f"Their score is {found.scores['score']:.2f}. It grows with the distance from real "
            "scans and with any lack of variety, and new real scans get about 0."
        )
    return Answer(GOOD_ENOUGH, headline, lines, tone)


def answers(found: Measurements, shareable: bool) -> list[Answer]:
    steps = list(next_steps(found, conclusion(found).code, len(found.held_back)))
    what_next = Answer(WHAT_NEXT, "", steps)
    return [_may_share(found, shareable), _good_enough(found, shareable), what_next]
