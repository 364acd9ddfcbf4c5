"""Which scans are one patient's, by a data set's own tables and by the scans' names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path

from unet3d.data.formats.files import stem_of
from unet3d.data.layouts.dicom import NO_ID
from unet3d.data.layouts.listing import Listing, note
from unet3d.data.layouts.lists import CaseList, lists_of
from unet3d.data.layouts.manifest import PATIENT_HEADINGS, patient_in
from unet3d.structs import Case

_PERSON = re.compile(
    r"(?<![a-z])(sub-[a-z0-9]+|(patient|pat|subject|subj|participant|person)[\W_]?\d+"
    r"|brats-[a-z-]+-\d{5})(?![a-z0-9])"
)
_VISIT = re.compile(
    r"(?<![a-z])(?:"
    r"(?:frame|visit|time_?point|time|tp|ses|session|day|week|month|phase|fraction|fx)[-_ ]?\d+"
    r"|(?:baseline|follow[-_ ]?up|fu|(?:pre|mid|post)[-_]?(?:op|rt|tx|treatment)?|retest)\d?"
    r"|[tv]\d\d?|ed|es|inhale|exhale|insp|exp|arterial|venous|portal|delayed|native|supine|prone"
    # Before a number, these would more likely name a whole collection.
    r"|(?:scan|study|exam|series|run)[-_ ]?\d\d?$|(?<=\d)[a-d]$"
    r"|(?<!\d)(?:(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|\d\d[-_.]\d\d[-_.](?:19|20)\d\d)$"
    r")(?![a-z0-9])"
)
_COLLECTION = re.compile(
    r"(site|cent(er|re)|hospital|scanner|batch|fold|set|task|cohort|group|class|grade|part)_?\d+$"
)
_MOST_VISITS = 30
_FEWEST_NUMBERED = 3  # Two numbers are as likely two sites as two patients.


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")


def _numbered_starts(key: str) -> list[str]:
    """Return the beginnings of a name that may end in a patient's number.

    A short number before a longer one is a site's, unless the longer one is a date.
    """
    numbers, starts = list(re.finditer(r"(\d+)[^\d_]*(?=_|$)", key)), []
    for own, after in pairwise([*numbers, None]):
        assert own is not None
        is_longer = after and len(after[1]) > max(len(own[1]), 2) and len(own[1]) < 4
        is_site = is_longer and after and not re.match(r"(19|20)\d\d", after[1])
        if not (is_site or _COLLECTION.search(key[: own.end()])):
            starts.append(key[: own.end()])
    return starts


def _are_people(keys: Collection[str], fewest: int) -> bool:
    """A cohort has more patients than a patient has scans, which tells them from sites."""
    sizes = Counter(keys).values()
    is_spread = len(sizes) ** 2 >= len(keys) and 2 * max(sizes, default=0) <= len(keys) + 1
    return len(sizes) >= fewest and is_spread


def _by_visit(texts: Collection[str]) -> dict[str, str]:
    """Take out words such as `frame01` and `followup`, wherever the rest still names somebody."""
    keys = {text: _words(_VISIT.sub("", text)) for text in texts}
    sizes, are_people = Counter(keys.values()), _are_people(keys.values(), 2)

    def is_somebody(key: str) -> bool:
        is_numbered = len(sizes) > 1 and bool(_numbered_starts(key))
        return bool(key) and sizes[key] <= _MOST_VISITS and (are_people or is_numbered)

    return {text: key if is_somebody(key) else _words(text) for text, key in keys.items()}


def _by_number(keys: Collection[str]) -> dict[str, str]:
    """Return what the names share that begin with one patient's number, as P7_1 and P7_2 do."""
    starts = {key: _numbered_starts(key) for key in keys}
    for depth in range(max(map(len, starts.values()), default=0)):
        cut = {key: own[depth] if own[depth:] else key for key, own in starts.items()}
        if _are_people(cut.values(), _FEWEST_NUMBERED):
            sizes = Counter(cut.values())
            return {key: start for key, start in cut.items() if sizes[start] > 1}
    return {}


def _text_of(case: Case, shared: str) -> str:
    """Return the folder that was taken for a case's patient, or else the case's own path."""
    folder = case.patient if case.patient and case.patient in case.name else ""
    is_visit = not _words(_VISIT.sub("", folder.casefold()))
    path = Path((case.name if is_visit else folder).removeprefix(shared))
    return (path.parent / (stem_of(path) or path.name)).as_posix().removesuffix("_0000").casefold()


def patients_by_name(cases: Sequence[Case]) -> tuple[dict[str, str], list[str]]:
    """Return the patient of each case whose name gives one, and the cases where that is a guess."""
    # A folder that holds them all, such as /home/person1, tells no two apart.
    levels = zip(*(case.name.split("/")[:-1] for case in cases), strict=False)
    shared = "".join(f"{own[0]}/" for own in takewhile(lambda own: len(set(own)) == 1, levels))
    texts = {case.name: _text_of(case, shared) for case in cases}
    visitless = {text: _VISIT.sub("", text) for text in texts.values()}
    keys = {
        text: _words(rest[: found.end()])
        for text, rest in visitless.items()
        if (found := _PERSON.search(rest))
    }
    others = _by_visit(visitless.keys() - keys.keys())
    guesses = _by_number(set(others.values()))
    keys |= {text: guesses.get(key, key) for text, key in others.items()}
    # A name that was not shortened keeps its place in the split, unless another one joins it.
    shortened = {key for text, key in keys.items() if key != _words(text)}
    patients = {name: keys[text] for name, text in texts.items() if keys[text] in shortened}
    # Where a second number follows, that one might be the patient's.
    unsure = {key for key, start in guesses.items() if re.search(r"\d", key.removeprefix(start))}
    guessed = [name for name, text in texts.items() if others.get(text) in unsure]
    if len(patients) == len(cases) > 1 and len(shortened) == 1:  # Then none can be held out.
        guessed = list(patients)
    return patients, sorted(guessed, key=lambda name: (patients[name], name))


def _in_list(listed: CaseList) -> dict[str, str]:
    rows = listed.rows()
    headings = dict.fromkeys(heading for row in rows for heading in row)
    if (column := next((each for each in PATIENT_HEADINGS if each in headings), None)) is None:
        return {}
    del headings[column]
    ids, owners = listed.naming_column(rows, [*headings, column]), defaultdict(set)
    for row in rows if ids != column else ():
        for name in listed.meant_by(row.get(ids, "")):
            owners[name].add(patient_in(row.get(column, "")))
    return {name: one for name, own in owners.items() if len(own) == 1 and (one := own.pop())}


def _in_sidecars(cases: Sequence[Case]) -> dict[str, str]:
    """dcm2niix leaves the DICOM patient ID in a JSON file that is named as the scan is."""
    patients = {}
    for case in cases:
        sidecar = CaseList(case.image.parent / f"{stem_of(case.image)}.json", {})
        if patient := patient_in(str(sidecar.sections().get("PatientID") or "")):
            patients[case.name] = patient
    return patients


def _is_guessed(case: Case) -> bool:
    """A patient that is only a file's or a folder's name may be one visit of several."""
    if case.patient is None:
        return True
    return not case.slices and (case.patient in case.name or bool(stem_of(Path(case.patient))))


def _without_placeholders(patients: Mapping[str, str]) -> dict[str, str]:
    """An anonymiser may have given everybody one ID."""
    named = {name: each for name, each in patients.items() if not NO_ID.fullmatch(each)}
    return named if len(set(named.values())) > 1 else {}


def link_patients(root: Path, listing: Listing) -> None:
    """Name the patients that DICOM, a manifest or `unet3d convert` has not named."""
    is_unknown = _is_guessed if root.is_dir() else lambda case: case.patient is None
    cases = [case for case in listing.cases if is_unknown(case) and not case.origin.is_generated]
    patients: dict[str, str] = {}
    if root.is_dir():
        for stated in (_in_sidecars(cases), *map(_in_list, lists_of(root, cases))):
            patients |= _without_placeholders(stated)
    by_name, guessed = patients_by_name([case for case in cases if case.name not in patients])
    patients |= by_name
    found = "begins as another scan's name does, so the two are taken for one patient"
    fix = "If they are not, give each scan's patient in a table or a manifest"
    listing.findings += note("names-as-patients", guessed, found, fix, shown=2)
    listing.cases = [replace(c, patient=patients.get(c.name, c.patient)) for c in listing.cases]
