"""The result of a blind reading."""

from collections.abc import Mapping
from dataclasses import asdict

from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.evaluation.reading.answers import Response, Responses
from unet3d.evaluation.reading.key import Key
from unet3d.evaluation.reading.reader_accuracy import agreement, reader_figures
from unet3d.evaluation.report.report import Report, Section, Table

_METHOD = (
    "Sensitivity is the share of samples that were called synthetic, and specificity the share of "
    "real scans that were called real. The AUC ranks the cases by answer and confidence. Guessing "
    "gives an accuracy and an AUC of 0.5. Intervals are 95%: Wilson's for shares, Newcombe's for "
    "the AUC, and a bootstrap over cases for kappa. They hold for these readers, not for others."
)


def _cell(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    if estimate.low == estimate.high:
        return f"{estimate.value:.2f}"
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _in_words(response: Response | None) -> str:
    if response is None:
        return "-"
    confidence = f" ({response.confidence})" if response.confidence else ""
    return f"{response.answer or '-'}{confidence}\n{response.note}".strip()


def _agreement(readers: Mapping[str, Responses], key: Key) -> tuple[str, object]:
    if len(readers) < 2:
        return "Agreement needs two readers.", None
    cases, unanimous, kappa = agreement(list(readers.values()), key)
    text = (
        f"Of the {cases} cases that all readers answered, they agree on a share of "
        f"{_cell(unanimous)}. Fleiss' kappa is {_cell(kappa) if kappa else 'not defined'}."
    )
    figures = {"unanimous": unanimous and asdict(unanimous), "kappa": kappa and asdict(kappa)}
    return text, {"cases": cases, **figures}


def _tells_apart(figures: Mapping[str, Estimate | None]) -> bool:
    """Return whether a reader differs from chance. Being nearly always wrong counts too."""
    judged = (figures["accuracy"], figures["auc"])
    return any(each is not None and not each.low <= 0.5 <= each.high for each in judged)


def reading_report(readers: Mapping[str, Responses], key: Key) -> Report:
    rows, records, findings, telling = [], {}, [], 0
    for name, responses in readers.items():
        figures = reader_figures(responses, key)
        answered = [response for response in responses.values() if response.answer]
        if skipped := len(key.cases) - len(answered):
            findings.append(f"{name} left {skipped} cases unanswered, which do not count.")
        if unsure := sum(response.confidence is None for response in answered):
            findings.append(f"{name} gave no confidence for {unsure} cases, which the AUC lacks.")
        telling += _tells_apart(figures)
        rows.append([name, str(len(answered)), *map(_cell, figures.values())])
        records[name] = {
            "answered": len(answered),
            **{figure: each and asdict(each) for figure, each in figures.items()},
            "responses": [
                {"case": case, **asdict(each)} for case, each in sorted(responses.items())
            ],
        }
    agreed, agreement_record = _agreement(readers, key)
    header = ["Reader", "Cases", "Accuracy", "Sensitivity", "Specificity", "AUC"]
    summary = Section(
        "Readers",
        findings=[agreed, *findings, *key.cues],
        text=_METHOD,
        tables=[Table(header, rows, is_summary=True)],
        record={"readers": records, "agreement": agreement_record, "cues": key.cues},
    )
    by_case = [
        [str(c.case), c.truth, c.name, *(_in_words(each.get(c.case)) for each in readers.values())]
        for c in key.cases
    ]
    cases = Section(
        "Cases",
        text="Each answer is followed by its confidence, from 1 to 5, and by any note.",
        tables=[Table(["Case", "Truth", "File", *readers], by_case)],
    )
    conclusion = f"{telling} of {len(readers)} readers told samples from real scans beyond chance."
    if not telling:
        conclusion += " That does not prove them alike: see how high the intervals reach."
    return Report("The result of a blind reading", [summary, cases], conclusion=conclusion)
