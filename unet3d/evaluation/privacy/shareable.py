"""What a report may hold if it is to leave the lab: no real scan, name or path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet3d.evaluation.privacy.memorisation import Screening
from unet3d.evaluation.scans import Scan

# A field that is not listed here is left out, so a new one is private until it is looked at.
_FIGURES = {
    *("format_version", "settings", "geometry", "counts", "verdicts", "score"),
    *("classifier", "history", "fidelity", "diversity", "tissue_percent", "hu_by_label"),
    *("ru_by_label", "autoencoder", "denoising", "paired", "differing", "runs"),
    *("conclusion", "standard", "answers", "differences", "label_fit"),
}
_LISTS_OF_NAMES = {"anatomy": "faults", "memorisation": "matches", "sending": "files"}


def extractor_name(name: str) -> str:
    return "a pretrained model" if Path(name).expanduser().exists() else name


def scrubbed(record: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in record.items() if key in _FIGURES}
    for key, private in _LISTS_OF_NAMES.items():
        if record.get(key):
            kept[key] = {name: each for name, each in record[key].items() if name != private}
    if "runs" in record:
        kept["source"] = []  # A comparison always has this field.
    return kept


def showable(samples: Sequence[Scan], copies: Screening) -> list[Scan]:
    """Return the samples that owe nothing to one patient, by their origins and by the screen.

    There are none if the set holds copies, or if there are too few scans to tell.
    """
    flagged = {match.name for match in copies.flagged}
    if not copies.screen.calibration.unseen or copies.has_copies:
        return []
    return [scan for scan in samples if scan.origin.may_be_shown and scan.name not in flagged]
