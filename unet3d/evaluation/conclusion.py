"""Whether samples can be used, in one sentence."""

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.verdicts import Verdict
from unet3d.runtime.wording import counted, listed


def conclusion(found: Measurements, with_names: bool = True) -> Verdict:
    patients, samples = found.patients, len(found.evaluated.synthetic)
    counts = f"{counted(patients, 'patient')} and {counted(samples, 'sample')}"
    too_few = f"{counts} are too few, and it takes {FEWEST_PATIENTS} of each"

    if found.copies.has_copies:
        cause = "some copy known patients"
        if with_names and (sure := found.copies.sure):
            others = f", and the screen found {len(sure) - 1} more" if len(sure) > 1 else ""
            cause = f"{sure[0].name} is a copy of {sure[0].nearest}{others}"
        return Verdict("copies", f"Do not use these samples as synthetic data, since {cause}.")
    if missing := found.missing_tissues:
        text = f"These samples cannot be used, since they lack {' as well as '.join(missing)}."
        return Verdict("unusable", text if found.has_enough else f"{text} For the rest, {too_few}.")
    if not found.has_enough:
        return Verdict("too-few", f"To judge these samples, {too_few}.")
    if found.lacks_variety:
        text = "These samples cannot stand for a cohort, since they are more alike than patients."
        return Verdict("unusable", text)
    if found.differences:
        text = f"These samples differ from real scans in their {listed(found.differences)}."
        return Verdict("distinguishable", text)
    if found.has_hint:
        text = f"With {counts}, the classifier hints at a difference, but chance may explain that."
        return Verdict("undistinguished", text)
    text = f"With {counts}, the samples cannot be told from real scans."
    return Verdict("undistinguished", f"{text} That does not prove them alike.")
