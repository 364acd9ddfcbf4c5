"""The report on a model that translates or restores images: its results beside the true scans."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from unet3d.evaluation.metrics.statistics import Estimate
from unet3d.evaluation.report.pictures import patient_sheet
from unet3d.evaluation.report.report import (
    INVENTED_DETAIL,
    Picture,
    Report,
    Section,
    Table,
    settings_section,
)
from unet3d.kinds.translation.metrics import PairedErrors
from unet3d.reports.montage import display_window
from unet3d.structs import Window

_DIFFERENCE = 200  # The differences that are shown as black and white.


def _pictures(found: PairedErrors, source_window: Window) -> Iterator[Picture]:
    """Yield each case's volumes, and then their differences from the true scan."""
    geometry = found.geometry
    for pair, results in found.shown:
        source = pair.source
        if pair.slice_centres is not None:  # Each thin slice shows the nearest thick one.
            distances = np.abs(np.arange(len(pair.scan))[:, None] - pair.slice_centres)
            source = source[distances.argmin(axis=1)]
        source = np.interp(source, source_window, display_window(geometry))
        shown = {"Source": source, "True scan": pair.scan, **results}
        names = [name.partition(" (")[0] for name in shown]
        caption = f"{pair.name}: the source, the true scan and the results"
        yield patient_sheet(caption, list(shown.values()), geometry, names)

        blank = np.zeros(pair.scan.shape)
        differences = [(each - pair.scan.astype(float)) * pair.body for each in results.values()]
        caption = (
            "Differences: each result less the true scan, inside the body. Black and white are "
            f"-{_DIFFERENCE} and +{_DIFFERENCE} {geometry.modality.unit}."
        )
        window = (-_DIFFERENCE, _DIFFERENCE)
        yield patient_sheet(caption, [blank, blank, *differences], geometry, names, window)


def paired_report(
    found: PairedErrors,
    source: str,
    settings: Mapping[str, Any],
    source_window: Window,
    shareable: bool,
) -> Report:
    *methods, baseline = found.errors
    columns = {method: found.metrics(method) for method in found.errors}
    rows = [
        [metric.title, *(str(column[key].estimate) for column in columns.values())]
        for key, metric in columns[baseline].items()
    ]
    patients = len(set(found.patients))
    whose = (
        "body of 1 held-out patient" if patients == 1 else f"bodies of {patients} held-out patients"
    )
    findings = [f"Inside the {whose}."]
    for method in methods:
        gain, side = found.gain(method), "lower"
        if gain.value < 0:
            gain, side = Estimate(-gain.value, -gain.high, -gain.low), "higher"
        findings.append(f"{method}: the MAE is {side} than the baseline's by {gain} percent.")
    record = {
        method: {key: asdict(metric.estimate) for key, metric in column.items()}
        | {"mae_gain_percent": asdict(found.gain(method))}
        for method, column in columns.items()
    }
    errors = Section(
        "Errors",
        findings=[*findings, f"Baseline: {baseline}.", INVENTED_DETAIL],
        tables=[Table(["", *columns], rows, is_summary=True)],
        record={"paired": record},
    )
    counts = {"held_out": len(found.patients)}
    sections = [
        errors,
        Section("Cases", pictures=list(_pictures(found, source_window))),
        settings_section(settings, geometry=asdict(found.geometry), counts=counts),
    ]
    return Report("Evaluation", sections, source, is_shareable=shareable)
