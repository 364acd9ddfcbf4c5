"""The result of a blind reading."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.evaluation.reading.answers import Response, Responses
from unet3d.evaluation.reading.key import Key, StudyCase
from unet3d.evaluation.reading.panel import Panel, cases_in_words
from unet3d.evaluation.reading.reader_accuracy import LEVEL, Performance, agreement, performance_of
from unet3d.evaluation.report.report import Report, Section, Table

_METHOD = (
    "A reader is beyond chance if a two-sided exact binomial test of the right answers gives p "
    f"under {LEVEL}. At most about one in {1 / LEVEL:.0f} readers who guess gets there. "
    "Sensitivity is the share of samples that were called synthetic, and specificity the share of "
    "real scans that were called real. The AUC ranks the cases by answer and confidence. Guessing "
    "gives an accuracy and an AUC of 0.5. Intervals are 95%: Clopper and Pearson's for shares, "
    "Newcombe's for the AUC, and a bootstrap over cases for kappa, which is 0 for agreement by "
    "chance and 1 for full agreement. They hold for these readers, not for others."
)


def _cell(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    if estimate.low == estimate.high:
        return f"{estimate.value:.2f}"
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def _in_words(response: Response | None) -> str:
    if response is None:
        return "-"
    confidence = f" ({response.confidence})" if response.confidence else ""
    return f"{response.answer or '-'}{confidence}"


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


def _without_repeats(key: Key) -> tuple[Key, list[str]]:
    """A study of an earlier release may show one volume twice."""
    firsts: dict[str, StudyCase] = {}
    findings = [
        f"Case {case.case} is the same volume as case {first.case}, and does not count."
        for case in key.cases
        if (first := firsts.setdefault(case.volume, case)) != case
    ]
    return replace(key, cases=list(firsts.values())), findings


def _remarks(name: str, responses: Responses, found: Performance, key: Key) -> Iterator[str]:
    answered = {case: each for case, each in responses.items() if each.answer}
    if skipped := [case.case for case in key.cases if case.case not in answered]:
        yield f"{name} gave no answer for {cases_in_words(skipped)}, which the figures lack."
    if unsure := sorted(case for case, each in answered.items() if each.confidence is None):
        yield f"{name} gave no confidence for {cases_in_words(unsure)}, which the AUC lacks."
    if 2 * 0.5**found.answered >= LEVEL:
        yield f"{name} answered too few cases for any result to be beyond chance."
    if found.is_beyond_chance and found.right < found.answered / 2:
        yield f"{name} was wrong more often than chance allows, which tells the sides apart too."
    if not found.is_beyond_chance and found.p_value_of_auc < LEVEL:
        yield (
            f"The answers of {name} could be guesses, but with their confidence they sort the "
            f"cases ({_p_value(found.p_value_of_auc)} for the AUC)."
        )


def _case_sections(readers: Mapping[str, Responses], key: Key) -> list[Section]:
    answers = [
        [str(c.case), c.truth, *(_in_words(each.get(c.case)) for each in readers.values()), c.name]
        for c in key.cases
    ]
    notes = [
        [str(case.case), case.truth, name, each[case.case].note]
        for case in key.cases
        for name, each in readers.items()
        if case.case in each and each[case.case].note
    ]
    cases = Section(
        "Cases",
        text="Each answer is followed by its confidence, from 1 for a guess to 5 for certain.",
        tables=[Table(["Case", "Truth", *readers, "File"], answers)],
    )
    noted = Section("Notes", tables=[Table(["Case", "Truth", "Reader", "Note"], notes)])
    return [cases, noted] if notes else [cases]


def _conclusion(performances: Sequence[Performance], panel: Panel) -> str:
    telling = sum(each.is_beyond_chance for each in performances)
    text = f"{telling} of {len(performances)} readers told samples from real scans beyond chance."
    if not telling:
        text += " That does not prove them alike: see how high the intervals reach."
    if panel.left_out:
        text += " Some answers could not be used, as is said below."
    return text


def reading_report(panel: Panel, key: Key) -> Report:
    counted, findings = _without_repeats(key)
    rows, records, performances = [], {}, []
    for name, responses in panel.readers.items():
        performances.append(found := performance_of(responses, counted))
        findings += _remarks(name, responses, found, counted)
        verdict = f"{'yes' if found.is_beyond_chance else 'no'} ({_p_value(found.p_value)})"
        right = f"{found.right} of {found.answered}"
        rows.append([name, right, verdict, *map(_cell, found.figures.values())])
        records[name] = {
            "answered": found.answered,
            "p_value": found.p_value,
            "beyond_chance": found.is_beyond_chance,
            **{figure: each and asdict(each) for figure, each in found.figures.items()},
            "responses": [
                {"case": case, **asdict(each)} for case, each in sorted(responses.items())
            ],
        }
    agreed, agreement_record = _agreement(panel.readers, counted)
    left_out = [f"Left out: {cause}" for cause in panel.left_out]
    header = ["Reader", "Right", "Beyond chance", "Accuracy", "Sensitivity", "Specificity", "AUC"]
    summary = Section(
        "Readers",
        findings=[*left_out, *panel.remarks, agreed, *findings, *key.cues],
        text=_METHOD,
        tables=[Table(header, rows, is_summary=True)],
        record={
            "readers": records,
            "agreement": agreement_record,
            "cues": key.cues,
            "left_out": panel.left_out,
        },
    )
    sections = [summary, *_case_sections(panel.readers, key)]
    conclusion = _conclusion(performances, panel)
    return Report("The result of a blind reading", sections, conclusion=conclusion)
