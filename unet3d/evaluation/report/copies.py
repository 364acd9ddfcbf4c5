"""The sections on patients among the samples: what the screen found, and what may be sent."""

from dataclasses import asdict
from functools import partial

from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.privacy.memorisation import Screening
from unet3d.evaluation.privacy.sending import objections
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.pictures import SHOWN, scrollable_pairs, side_by_side
from unet3d.evaluation.report.report import Picture, Report, Section, Table

MEMORISATION = "Memorisation"
_NAMED = 10  # Files on the terminal. The page and the JSON list all.


def _flagged_at_the_base(copies: Screening) -> int | None:
    if len(copies.screen.galleries) == 1:
        return None
    return sum(bool(match.flagged_at_the_base) for match in copies.matches)


def _finding(copies: Screening) -> str:
    screen, count = copies.screen, len(copies.matches)
    finding = f"{len(copies.flagged)} of {count} samples are flagged as possible copies"
    if (at_the_base := _flagged_at_the_base(copies)) is not None:
        finding += f", {at_the_base} of them on the base model's grid"
    if copies.sure:
        return f"{finding}. {len(copies.sure)} are sure copies, far nearer than chance brings any."
    if screen.expected_rate is None:
        return f"{finding}. With under three patients, only a sure copy can be found."
    return (
        f"{finding}, and none is a sure one. By an estimate from {len(screen.calibration.unseen)} "
        f"real scans, about {screen.expected_rate:.0%} of new patients would be flagged too, and "
        f"chance alone may flag up to {screen.most_by_chance(count)} of {count}."
    )


def memorisation_section(found: Measurements, shareable: bool) -> Section:
    copies, geometry = found.copies, found.evaluated.real.geometry
    screen, finding = copies.screen, _finding(copies)
    if not screen.real.is_complete:
        finding += " Some scans that the model learnt from could not be had."
    text = f"{finding} This is a screen, not a guarantee of privacy."
    if not shareable:
        text += (
            " The closest pairs follow, each sample to the left of its nearest known scan. They "
            "are not aligned, so a copy may be mirrored, turned or warped."
        )
    caption = "Distance ratios of samples and of unseen scans"
    pictures = [Picture(caption, partial(charts.ratios, found), ())]
    samples = {scan.name: scan for scan in found.evaluated.synthetic}
    known = {
        s.name: s for s in (*screen.real.training, *screen.real.held_out, *screen.real.further)
    }
    pairs = []
    for match in copies.matches[:SHOWN]:
        verdict = ", a sure copy" if match.is_sure else ", flagged" if match.flagged else ""
        caption = (
            f"{match.name} and {match.nearest}{verdict}. Correlation {match.correlation:.2f}, "
            f"distance ratio {match.ratio:.2f}."
        )
        pair = samples[match.name], known[match.nearest].on_grid(geometry)
        pictures.append(side_by_side(caption, *pair, geometry))
        pairs.append((f"{match.name} (above) and {match.nearest} (below).", *pair))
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
        scrollables=scrollable_pairs(pairs, geometry),
    )


def sending_section(found: Measurements, shareable: bool) -> Section:
    """Say whether the samples' folder may be sent, and which of its files may show a patient."""
    heading, files = "May I send this folder?", found.evaluated.files
    if files is None:
        return Section(heading, record={"sending": None})
    reasons = objections(files, found.evaluated.synthetic, found.copies)
    held = {name: reason for name, reason in reasons.items() if reason}
    may_send = not (held or found.copies.has_copies)
    answer = f"Nothing speaks against sending any of the folder's {len(files)} files."
    if not may_send:
        answer = (
            f"Do not send this folder: {len(held)} of its {len(files)} files may show a patient."
        )
    findings = [f"Do not send {name}: it {reason}." for name, reason in held.items()]
    if len(findings) > _NAMED:
        findings[_NAMED:] = [f"The page names {len(findings) - _NAMED} more such files."]
    rows = [[name, f"No: it {reason}"] for name, reason in held.items()]
    rows += [[name, "Yes"] for name in reasons if name not in held]
    listed = [{"name": name, "may_send": not why, "why": why} for name, why in reasons.items()]
    return Section(
        heading,
        findings=[] if shareable else findings,
        text=answer,
        tables=[] if shareable else [Table(["File", "May it be sent?"], rows)],
        record={"sending": {"may_send": may_send, "held_back": len(held), "files": listed}},
    )


def screen_finding(report: Report) -> str | None:
    """Return what the screen for copies found, or None if the report has no such section."""
    return next((s.findings[0] for s in report.sections if s.heading == MEMORISATION), None)


def is_memorising(report: Report) -> bool:
    return any(verdict["code"] == "memorising" for verdict in report.as_json().get("verdicts", ()))


def shows_copying_model(report: Report) -> bool:
    return bool(report.as_json().get("memorisation", {}).get("model_copies"))
