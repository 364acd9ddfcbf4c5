"""A run's split.json: which cases it trains on and holds out, and their labels' names."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from unet3d.data.cohort.cases import Cohort
from unet3d.runtime.errors import InputError
from unet3d.runtime.formats import read_record, record_text
from unet3d.runtime.upgrades import upgrade_split

# Version 2 reads DICOM with its contours, and names their labels. Version 3 lists samples, and
# has today's names and digests.
FORMAT_VERSION = 3
_FILE_DIGEST = 16  # Characters for each of a case's files. The mask's come second.
SPLIT = "split.json"


@dataclass(frozen=True)
class StoredSplit:
    training: dict[str, str]  # Each case's digest, by its name.
    validation: dict[str, str]
    samples: Sequence[str]  # The training cases that a model made.
    structures: Sequence[str] | None  # The labels that named structures were given.
    twins: list[list[str]] | None  # As in `Cohort`. None if the run stored none.
    one_sided: list[str]
    skipped: Sequence[str] = ()
    is_outdated: bool = False  # Today's readers may give its cases other names and digests.

    @property
    def sides(self) -> dict[str, dict[str, str]]:
        return {"training": self.training, "validation": self.validation}

    def text(self) -> str:
        record = asdict(self) | {"reading_rules": FORMAT_VERSION}
        del record["is_outdated"]
        return record_text(FORMAT_VERSION, record)


def split_text(cohort: Cohort) -> str:
    digests = cohort.digests()
    return StoredSplit(
        digests["training"],
        digests["validation"],
        [case.name for case in cohort.training if case.is_generated],
        cohort.structures,
        cohort.twins,
        cohort.one_sided,
        cohort.skipped,
    ).text()


def read_split(run: Path) -> StoredSplit:
    path, sides = run / SPLIT, ("training", "validation")
    record = upgrade_split(read_record(path, FORMAT_VERSION, sides))
    for side in sides:
        cases = record[side]
        if not (isinstance(cases, dict) and all(isinstance(each, str) for each in cases.values())):
            raise InputError(f"{path} is damaged: {side} is no table of cases. Restore it.")
    if not record["training"]:
        raise InputError(f"{path} is damaged: it lists no training case. Restore it.")
    for key in ("samples", "structures"):
        if not isinstance(record[key] or [], list):
            raise InputError(f"{path} is damaged: {key} is no list of names. Restore it.")
    structures = [str(name) for name in record["structures"] or ()]
    return StoredSplit(
        record["training"],
        record["validation"],
        record["samples"] or [],
        structures or None,
        record["twins"],
        record["one_sided"],
        record.get("skipped") or [],
        record["is_outdated"],
    )


def scan_digest(digest: str) -> str:
    """Return the part of a case's digest that is its scan's, without its mask's and its class."""
    return digest[:_FILE_DIGEST]


def digest_without_mask(digest: str) -> str:
    return digest[:_FILE_DIGEST] + digest[2 * _FILE_DIGEST :]
