"""nnU-Net's cross-validation folds for a dataset that holds samples, with no leak through them."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from unet3d.data.formats.files import stem_of
from unet3d.data.formats.records import record_of
from unet3d.data.formats.volumes import read_origin, read_volume
from unet3d.data.layouts.description import read_description, read_origins
from unet3d.data.layouts.listing import Listing
from unet3d.data.layouts.patients import link_patients
from unet3d.data.preparation.preprocess import digest_of
from unet3d.data.writers.base import TrainingScans
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, record_text
from unet3d.runtime.ownership import Ledger, checksum, matches
from unet3d.structs import Case

FOLDS = "splits_final.json"
GENERATORS, _FORMAT_VERSION = "generators.json", 1
_HOME = "nnUNet_preprocessed"
_COUNT, _SEED = 5, 12345  # nnU-Net's own, so that its default folds are a fair baseline.


def identifier_of(name: str) -> str:
    return (stem_of(Path(name)) or Path(name).name).removesuffix("_0000")


@dataclass
class _Dataset:
    folder: Path

    @cached_property
    def scans(self) -> dict[str, Path]:
        files = sorted(self.folder.glob("imagesTr/[!.]*_0000.nii.gz"))
        return dict(sorted((identifier_of(file.name), file) for file in files))

    @cached_property
    def origins(self) -> dict[str, dict[str, str]]:
        path = self.folder / "dataset.json"
        return read_origins(path, read_description(path))

    @cached_property
    def patients(self) -> dict[str, str]:
        """Each real case's patient."""
        real = [
            Case(file.name, file, patient=self.origins.get(case, {}).get("patient") or None)
            for case, file in self.scans.items()
            if not read_origin(file).is_generated
        ]
        link_patients(self.folder, listing := Listing("nnU-Net", real))
        patients = {identifier_of(case.name): case.patient for case in listing.cases}
        return {case: patient or f"case {case}" for case, patient in patients.items()}

    @cached_property
    def _by_content(self) -> dict[str, str]:
        files = [*self.folder.glob("labelsTr/[!.]*.nii.gz"), *self.scans.values()]
        sources = {
            own.get(kind, ""): case
            for case, own in self.origins.items()
            for kind in ("scan", "mask")
        }
        return sources | {checksum(file): identifier_of(file.name) for file in files}

    def case_named(self, name: str) -> str | None:
        """Find a case by its name here, or in the folder that it was converted from."""
        converted = (case for case, origin in self.origins.items() if origin.get("source") == name)
        return next(
            (each for each in (*converted, identifier_of(name)) if each in self.scans), None
        )

    def _inputs(self, sample: str) -> Iterator[str | None]:
        """The cases whose files it was made from. None stands for a file from elsewhere."""
        record = record_of(self.scans[sample])
        if not (request := record.get("request")):
            if not re.fullmatch(r"sample_-?\d+_\d+", sample):  # Then it has its input's name.
                first = re.sub(r"_s\d+$", "", sample)
                yield None if first == sample else self.case_named(first)
            return
        files = {name: request.get(name) for name in ("mask", "scan")} | (
            request.get("images") or {}
        )
        for file in filter(None, files.values()):
            found = {self.case_named(file["name"]), self._by_content.get(file["sha256"])}
            yield from found - {None, sample} or [None]

    def sources(self, sample: str, seen: frozenset[str] = frozenset()) -> set[str | None]:
        """The patients behind a sample, also through other samples."""
        found: set[str | None] = set()
        for case in self._inputs(sample):
            if case is None or case in self.patients:
                found.add(case and self.patients[case])
            elif case in self.scans and case not in seen:
                found |= self.sources(case, seen | {sample})
        return found

    def is_traced(self, sample: str) -> bool:
        """Whether it was made from this dataset's patients, and from no file from elsewhere."""
        return bool(self.sample_sources[sample]) and None not in self.sample_sources[sample]

    @cached_property
    def unseen_cases(self) -> dict[str, list[str]]:
        """By each generator's run, the real cases whose patients it never learnt from."""
        path = self.folder / GENERATORS
        if not path.exists():
            return {}
        return read_record(path, _FORMAT_VERSION, ["unseen"])["unseen"]

    def unseen_by_maker_of(self, sample: str) -> set[str]:
        return set(self.unseen_cases.get(record_of(self.scans[sample]).get("run") or "", ()))

    def samples_apart_from(self, validation: Collection[str]) -> list[str]:
        """Return the samples that owe nothing to the patients of these cases."""
        held_out = {self.patients[case] for case in validation}
        return [
            sample
            for sample, behind in self.sample_sources.items()
            if not behind & held_out and self.unseen_by_maker_of(sample) >= set(validation)
        ]

    @cached_property
    def sample_sources(self) -> dict[str, set[str | None]]:
        return {case: self.sources(case) for case in self.scans if case not in self.patients}


def read_folds(path: Path, real: Collection[str]) -> list[tuple[list[str], list[str]]]:
    try:
        sides = ((fold["train"], fold["val"]) for fold in json.loads(path.read_bytes()))
        return [
            ([c for c in train if c in real], [c for c in val if c in real]) for train, val in sides
        ]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is no list of train and val folds. Mend or move it.") from None


def _new_folds(patients: dict[str, str]) -> list[tuple[list[str], list[str]]]:
    people = list(dict.fromkeys(patients.values()))
    order = np.random.RandomState(_SEED).permutation(len(people))
    held = ({people[at] for at in part} for part in np.array_split(order, min(_COUNT, len(people))))
    return [
        (
            [c for c in patients if patients[c] not in own],
            [c for c in patients if patients[c] in own],
        )
        for own in held
    ]


def _home(folder: Path) -> Path:
    return Path(os.environ.get(_HOME, f"${_HOME}"), folder.resolve().name, FOLDS)


def _is_ours(path: Path) -> bool:
    return any(Ledger(path.parent, verb).may_write(path) for verb in ("sample", "convert"))


def _real_folds(dataset: _Dataset) -> tuple[list[tuple[list[str], list[str]]], Path | None]:
    """Return the user's own folds and their file, or else new folds and None.

    Our own last file still holds their folds, after they have moved theirs away.
    """
    beside, home, patients = dataset.folder / FOLDS, _home(dataset.folder), dataset.patients
    if not _is_ours(beside):
        return read_folds(beside, patients), beside
    is_our_copy = matches(home, *Ledger(dataset.folder, "sample").checksums(beside))
    if home.is_file() and not is_our_copy:
        return read_folds(home, patients), home
    if beside.is_file():
        folds = read_folds(beside, patients)
        known = {case for fold in folds for side in fold for case in side}
        if known and folds != _new_folds({c: patients[c] for c in patients if c in known}):
            return folds, beside
    return _new_folds(patients), None


def _advice(written: Path) -> str:
    """nnU-Net's planner copies the dataset's folds, and fails if it has a copy that differs."""
    beside, home, commands = written.with_name(FOLDS), _home(written.parent), []
    if written != beside:
        commands.append(shlex.join(["mv", "--backup=numbered", str(written), str(beside)]))
    if _HOME not in os.environ:
        quoted = f'"${_HOME}"/' + shlex.quote(f"{home.parent.name}/{FOLDS}")
        commands.append(f"[ ! -e {quoted} ] || mv --backup=numbered {quoted} {quoted}.old")
    elif home.exists() and not matches(home, checksum(written)):
        commands.append(shlex.join(["mv", "--backup=numbered", str(home), f"{home}.old"]))
    advice = (
        f"{written} has folds that never validate on samples. nnU-Net takes them when it plans."
    )
    if commands:
        advice += " So that it takes these, and no older ones, run this before you plan:\n  "
    return advice + "\n  ".join(commands)


def sides_in_fold(folder: Path, fold: int) -> dict[str, str]:
    """Return each scan's side in one fold, by its file's name."""
    dataset = _Dataset(folder)
    folds = _real_folds(dataset)[0] if len(set(dataset.patients.values())) > 1 else []
    if fold >= len(folds):
        raise InputError(
            f"data.fold is {fold}, and {folder} has {len(folds)} folds, counted from 0. It must be "
            "an nnU-Net dataset of .nii.gz files, as `unet3d convert` writes."
        )
    train, val = folds[fold]
    # A sample that owes something to an unknown patient may owe it to a held-out one.
    samples = [
        sample
        for sample in dataset.samples_apart_from(val)
        if dataset.is_traced(sample) or read_origin(dataset.scans[sample]).may_be_shown
    ]
    sides = {"training": train + samples, "validation": val}
    return {dataset.scans[case].name: side for side, cases in sides.items() for case in cases}


def sides_by_folds(
    root: Path, groups: Mapping[str, list[Case]], fraction: float, seed: int
) -> dict[str, str]:
    """Hold out whole folds of a dataset's own, which may be all that says who a patient is.

    Folds that part a known patient were drawn by scan, and say nothing.
    """
    path, cases = root / FOLDS, list(chain(*groups.values()))
    is_theirs = (root / "imagesTr").is_dir() and not Ledger(root, "sample").may_write(path)
    if not (fraction and is_theirs) or any(case.split for case in cases):
        return {}
    real = [case.name for case in cases if not case.origin.is_generated]
    names = {re.sub(r"_\d{4}$", "", stem_of(Path(name)) or name): name for name in real}
    names |= {stem_of(Path(name)) or name: name for name in real}
    if not (folds := [(train, val) for train, val in read_folds(path, names) if train and val]):
        return {}
    usual = np.mean([len(val) / len(train + val) for train, val in folds])
    count = max(min(round(fraction / usual), len(folds) - 1), 1)
    held_out = {case for at in range(count) for case in folds[(seed + at) % len(folds)][1]}
    listed = {case for train, val in folds for case in train + val}
    sides = {names[case]: "validation" if case in held_out else "training" for case in listed}
    is_parted = (
        len({sides[c.name] for c in own if c.name in sides}) > 1 for own in groups.values()
    )
    return {} if any(is_parted) else sides


def _unseen_cases(
    dataset: _Dataset, learnt: TrainingScans, on_read: Callable[[Path], object]
) -> set[str]:
    """Find patients by their scans' names and voxels, since a dataset may have renamed them."""
    cases = {dataset.case_named(name) for name in learnt.names}
    for case in dataset.patients.keys() - cases:
        on_read(dataset.scans[case])
        if digest_of(read_volume(dataset.scans[case], "sform")) in learnt.digests:
            cases.add(case)
    seen: set[str | None] = {dataset.patients[case] for case in dataset.patients if case in cases}
    unseen = set(dataset.patients)
    for sample in map(dataset.case_named, learnt.samples):  # They pass their own patients on.
        if sample is None or sample in dataset.patients:
            return set()
        seen |= dataset.sample_sources[sample]
        unseen &= dataset.unseen_by_maker_of(sample)
    return {case for case in unseen if dataset.patients[case] not in seen}


def admit_generator(
    folder: Path, learnt: TrainingScans, on_read: Callable[[Path], object] = lambda path: None
) -> set[str]:
    """Return the real cases that a generator has not seen. Refuse it if they fill no fold."""
    dataset, ledger = _Dataset(folder), Ledger(folder, "sample")
    if len(set(dataset.patients.values())) < 2:
        return set()
    ledger.require(folder / GENERATORS, "--out")
    folds, unseen = _real_folds(dataset)[0], set[str]()
    if learnt.gap or not learnt.run:
        problem = (
            f"the generator's patients are unknown, since {learnt.gap or 'its run has no log'}"
        )
    else:
        unseen = _unseen_cases(dataset, learnt, on_read)
        problem = "the generator has learnt from a validation patient of every fold"
    if not any(val and unseen >= set(val) for _, val in folds):
        recipe = learnt.retraining or ["condition=joint"]
        words = ["unet3d", "train", *recipe, f"data.root={folder}", "data.fold=0", "run.dir=null"]
        raise InputError(
            f"--out: the samples could leak into every fold of {folder}: {problem}. Choose an "
            "--out with no real scans, or sample from a generator that holds a fold out:\n  "
            + shlex.join(words)
        )
    return unseen


def record_generator(folder: Path, run: str, unseen: Collection[str]) -> None:
    """Later folds must know it, when another generator adds its samples."""
    known = {"unseen": {**_Dataset(folder).unseen_cases, run: sorted(unseen)}}
    Ledger(folder, "sample").write_text(folder / GENERATORS, record_text(_FORMAT_VERSION, known))


def write_folds(folder: Path) -> Iterator[str]:
    """Yield what to tell the user. Their own folds, if they have any, are kept and added to."""
    dataset, ledger, path = _Dataset(folder), Ledger(folder, "sample"), folder / FOLDS
    patients = dataset.patients
    if len(set(patients.values())) < 2:
        yield f"{folder} has too few real patients for folds: nnU-Net would validate on samples."
        return
    real, theirs = _real_folds(dataset)
    if added := sorted(patients.keys() - {case for fold in real for side in fold for case in side}):
        yield f"Warning: {theirs} has {len(added)} real cases in no fold, such as {added[0]}."
    joining = [dataset.samples_apart_from(val) for _, val in real]
    folds = [
        {"train": train + samples, "val": val}
        for (train, val), samples in zip(real, joining, strict=True)
    ]
    if _is_ours(path) and not ledger.may_write(path):  # It is from `unet3d convert`.
        ledger.adopt(path)
    path = ledger.spare_name(path, replace_own=True)
    ledger.write_text(path, json.dumps(folds, indent=1) + "\n")
    if theirs:
        yield f"The samples are added to the folds of {theirs}."
    counts = ", ".join(f"{len(samples)} in fold {at}" for at, samples in enumerate(joining))
    yield f"Samples join only the folds whose validation patients they owe nothing to: {counts}."
    if left_out := sorted(dataset.sample_sources.keys() - set(chain(*joining))):
        yield (
            f"{len(left_out)} samples are in no fold, such as {left_out[0]}: they could leak into "
            "each, or their generator is unknown. Repeat their command to make it known."
        )
    yield _advice(path)
    if strangers := sum(None in own for own in dataset.sample_sources.values()):
        yield (
            f"Warning: {strangers} samples were made from files that are not in this dataset. If "
            "those files are of its patients, name them as their cases are."
        )
