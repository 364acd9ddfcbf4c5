"""Gather the readers of a study from their files. A file that cannot be used blocks no other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unet3d.evaluation.reading.answers import Response, Responses, identity_of, read_answers
from unet3d.evaluation.reading.key import Key
from unet3d.runtime.errors import InputError, bullet_list, explained

_MOST_NAMED = 10


@dataclass(frozen=True)
class Panel:
    readers: dict[str, Responses] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # Each cause, with its fix.
    remarks: list[str] = field(default_factory=list)


def cases_in_words(cases: Sequence[int]) -> str:
    if len(cases) > _MOST_NAMED:
        return f"{len(cases)} cases"
    return f"{'case' if len(cases) == 1 else 'cases'} {', '.join(map(str, cases))}"


def _joined(given: Sequence[Response]) -> Response | None:
    """Return what several files say of one case, or None if they contradict each other."""
    answers = {each.answer for each in given} - {None}
    confidences = {each.confidence for each in given} - {None}
    if len(answers) > 1 or len(confidences) > 1:
        return None
    notes = dict.fromkeys(each.note for each in given)
    whole = [note for note in notes if sum(note in other for other in notes) == 1]
    return Response(next(iter(answers), None), next(iter(confidences), None), "\n".join(whole))


def _add_reader(panel: Panel, name: str, files: dict[Path, Responses]) -> None:
    joined = {
        case: _joined([each[case] for each in files.values() if case in each])
        for case in sorted(set().union(*files.values()))
    }
    holders = f"{' and '.join(map(str, files))} hold answers of {name}"
    if differing := [case for case, response in joined.items() if response is None]:
        panel.left_out.append(
            f"{holders}, which differ in {cases_in_words(differing)}. Give only the latest file, "
            "or change a name in the column named reader if they are two people."
        )
        return
    if len(files) > 1:
        panel.remarks.append(f"{holders}. None contradicts another, so they count as one reader's.")
    panel.readers[name] = {case: response for case, response in joined.items() if response}


def _share_no_case(readers: Iterable[Responses]) -> bool:
    cases = [case for responses in readers for case in responses]
    return len(cases) == len(set(cases))


def read_panel(paths: Sequence[Path], key: Key) -> Panel:
    panel, names = Panel(), dict[str, str]()
    files: dict[str, dict[Path, Responses]] = {}
    for path in paths:
        try:
            with explained():
                readers = read_answers(path, key)
        except InputError as error:
            panel.left_out.append(str(error))
            continue
        if len(readers) > 1 and _share_no_case(readers.values()):
            panel.remarks.append(
                f"{path} names the readers {', '.join(readers)}, who share no case. If they are "
                "one person, write one name in every row."
            )
        for name, responses in readers.items():
            files.setdefault(names.setdefault(identity_of(name), name), {})[path] = responses
    for name, own in files.items():
        _add_reader(panel, name, own)
    if not panel.readers:
        raise InputError(f"--answers: nothing can be scored:\n{bullet_list(panel.left_out)}")
    return panel
