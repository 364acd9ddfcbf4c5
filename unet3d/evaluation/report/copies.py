"""The sections on patients among the samples: what the screen found, and what may be sent."""

from dataclasses import asdict
from functools import partial

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.privacy.memorisation import Screening
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.pictures import SHOWN, scrollable_pairs, side_by_side
from unet3d.evaluation.report.plates import pairs_plate
from unet3d.evaluation.report.report import Report, Section, Table

MEMORISATION = "Copies of patients"
_NAMED = 10  # Files on the terminal. The page and the JSON list all.
_MOST_PAIRS = 18


def _flagged_at_the_base(copies: Screening) -> int | None:
    if len(copies.screen.galleries) == 1:
        return None
    return sum(bool(match.flagged_at_the_base) for match in copies.matches)


def _finding(copies: Screening) -> str:
    screen, count = copies.screen, len(copies.matches)
    finding = f"The screen flagged {len(copies.flagged)} of {count} samples as possible copies"
    if (at_the_base := _flagged_at_the_base(copies)) is not None:
        finding += f", {at_the_base} of them on the base model's grid"
    if copies.sure:
        return f"{finding}. It is sure of {len(copies.sure)}, far nearer than chance brings any."
    if screen.expected_rate is None:
        return f"{finding}. With under three patients, only a sure copy can be found."
    return (
        f"{finding}, and is sure of none. By an estimate from {len(screen.calibration.unseen)} "
        f"real scans, about {screen.expected_rate:.0%} of new patients would be flagged too, and "
        f"chance alone may flag up to {screen.most_by_chance(count)} of {count}."
    )


def memorisation_section(found: Measurements, shareable: bool) -> Section:
    copies, geometry = found.copies, found.evaluated.real.geometry
    screen, finding = copies.screen, _finding(copies)
    if not screen.real.is_complete:
        finding += " Some scans that the model learnt from could not be had."
    text = (
        "This is a screen, not a guarantee of privacy. A sample's distance ratio is its distance "
        "to the nearest patient, over that to the next five. A copy has a ratio near 0, and a "
        "sample is flagged if its ratio is lower than nearly all real scans have among themselves."
    )
    if not shareable:
        text += (
            " The closest pairs follow, each sample to the left of its nearest known scan. They "
            "are not aligned, so a copy may be mirrored, turned or warped."
        )
    samples = {scan.name: scan for scan in found.evaluated.synthetic}
    known = {
        s.name: s for s in (*screen.real.training, *screen.real.held_out, *screen.real.further)
    }
    pictures, pairs, scrolled = [], [], []
    for match in copies.matches[: min(max(len(copies.flagged), SHOWN), _MOST_PAIRS)]:
        verdict = "A sure copy: " if match.is_sure else "Flagged: " if match.flagged else ""
        caption = f"{verdict}{match.name} and {match.nearest}. Distance ratio {match.ratio:.2f}."
        pair = samples[match.name], known[match.nearest].on_grid(geometry)
        pictures.append(side_by_side(caption, *pair, geometry, match.flagged))
        pairs.append((match, *pair))
        scrolled.append((f"{verdict}{match.name} (above) and {match.nearest} (below).", *pair))
    caption = "Distance ratios of samples and of unseen scans"
    pictures.append(charts.picture(caption, partial(charts.ratios, found)))
    record = {
        "threshold": screen.calibration.threshold,
        "rate": screen.calibration.rate,
        "expected_rate": screen.expected_rate,
        "calibration_scans": len(screen.calibration.unseen),
        "flagged": len(copies.flagged),
        "sure": len(copies.sure),
        "flagged_at_the_base": _flagged_at_the_base(copies),
        "model_copies": copies.model_copies,
        "matches": [asdict(match) for match in copies.matches],
    }
    return Section(
        MEMORISATION,
        findings=[finding],
        text=text,
        pictures=pictures,
        record={"memorisation": record},
        scrollables=scrollable_pairs(scrolled[:SHOWN], geometry),
        figures=[pairs_plate(pairs[:SHOWN], geometry)] if found.fidelity else [],
    )


def sending_section(found: Measurements, shareable: bool) -> Section:
    """Name the files of the samples' folder that may show a patient."""
    heading, files, held = "Files that must not be sent", found.evaluated.files, found.held_back
    if files is None:
        return Section(heading, record={"sending": None})
    findings = [f"Do not send {name}: it {reason}." for name, reason in held.items()]
    rows = [[name, f"It {reason}."] for name, reason in held.items()]
    if len(findings) > _NAMED:
        findings[_NAMED:] = [f"The page names {len(findings) - _NAMED} more such files."]
    listed = [
        {"name": file.name, "may_send": file.name not in held, "why": held.get(file.name)}
        for file in files
    ]
    may_send = not (held or found.copies.has_copies)
    return Section(
        heading,
        tables=[] if shareable else [Table(["File", "Why"], rows)],
        record={"sending": {"may_send": may_send, "held_back": len(held), "files": listed}},
        on_terminal=[] if shareable else findings,
    )


def screen_finding(report: Report) -> str | None:
    """Return what the screen for copies found, or None if the report has no such section."""
    return next((s.findings[0] for s in report.sections if s.heading == MEMORISATION), None)


def is_memorising(report: Report) -> bool:
    return any(verdict["code"] == "memorising" for verdict in report.as_json().get("verdicts", ()))


def shows_copying_model(report: Report) -> bool:
    return bool(report.as_json().get("memorisation", {}).get("model_copies"))
