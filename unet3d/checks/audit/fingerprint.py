"""A cohort in a few numbers, and the cases that stand out from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from unet3d.data.preparation.profile import PERCENTILES, Profile
from unet3d.structs import Finding

AXES = ("depth", "height", "width")
_FEWEST_FOR_OUTLIERS = 5
_OUTLIER_RATIO = 1.5
_OUTLIER_VALUE = 300
_OUTLIER_DEVIATIONS = 5


@dataclass(frozen=True)
class Spread:
    minimum: list[float]
    median: list[float]
    maximum: list[float]


@dataclass(frozen=True)
class Fingerprint:
    shape: Spread
    spacing: Spread
    field_of_view: Spread
    percentiles: Spread

    def rows(self, unit: str) -> list[list[str]]:
        """A table with a header row, for the terminal and the page."""
        named = [
            (f"Shape ({', '.join(AXES)})", self.shape, " x ", ".0f"),
            ("Spacing, mm", self.spacing, " x ", ".2f"),
            ("Field of view, mm", self.field_of_view, " x ", ".0f"),
            (
                f"{unit} percentiles {', '.join(map(str, PERCENTILES))}",
                self.percentiles,
                ", ",
                ".0f",
            ),
        ]
        rows = [["", "minimum", "median", "maximum"]]
        for name, spread, joint, digits in named:
            cells = [joint.join(format(v, digits) for v in each) for each in vars(spread).values()]
            rows.append([name, *cells])
        return rows


def column(profiles: Mapping[str, Profile], field: str) -> np.ndarray:
    return np.array([getattr(profile, field) for profile in profiles.values()], dtype=float)


def fingerprint_of(profiles: Mapping[str, Profile]) -> Fingerprint:
    def spread(field: str) -> Spread:
        return Spread(*np.percentile(column(profiles, field), (0, 50, 100), axis=0).tolist())

    return Fingerprint(*map(spread, ("shape", "spacing", "field_of_view", "percentiles")))


def _stands_out(values: np.ndarray, least: float) -> np.ndarray:
    distance = np.abs(values - np.median(values))
    return distance > max(least, _OUTLIER_DEVIATIONS * float(np.median(distance)))


def outliers(profiles: Mapping[str, Profile], unit_of_values: str = "HU") -> Iterator[Finding]:
    if len(profiles) < _FEWEST_FOR_OUTLIERS:
        return
    measures = [
        (
            "75th percentile",
            unit_of_values,
            column(profiles, "percentiles")[:, PERCENTILES.index(75)],
        )
    ]
    for field in ("spacing", "field_of_view"):
        for axis, values in zip(AXES, column(profiles, field).T, strict=True):
            measures.append((f"{axis} {field.replace('_', ' ')}", "mm", values))
    remarks: dict[str, list[str]] = {}
    for what, unit, values in measures:
        scale, least = (
            (values, _OUTLIER_VALUE) if unit != "mm" else (np.log(values), np.log(_OUTLIER_RATIO))
        )
        for index in np.flatnonzero(_stands_out(scale, least)):
            remark = f"its {what} is {values[index]:.4g} {unit} (median {np.median(values):.4g})"
            remarks.setdefault(list(profiles)[index], []).append(remark)
    for name, found in remarks.items():
        yield Finding("outlier", name, "; ".join(found), "Check that it belongs here", fatal=False)
