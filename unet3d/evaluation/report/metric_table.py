"""Metrics beside their baselines, as a table and as a record."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from unet3d.evaluation.metrics.metric import Metric
from unet3d.evaluation.report.report import Table

BEYOND = "beyond"
BASELINES = (
    "The baseline is what real scans get against other real scans, and a figure is beyond it if it "
    "is worse than that range. Among so many figures, chance alone may put one there."
)


def metric_table(
    heading: str, metrics: Mapping[str, Metric], note: str, has_enough: bool = True
) -> Table:
    """Tabulate metrics beside their baselines. With too few scans, passing says nothing."""
    passed = "within" if has_enough else "too few to tell"
    rows = [
        [m.title, str(m.estimate), str(m.baseline), BEYOND if m.beyond_baseline else passed]
        for m in metrics.values()
    ]
    header = [heading, "Samples (95% interval)", "Baseline: real against real", ""]
    return Table(header, rows, is_summary=True, note=note)


def metric_record(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    return {
        key: {
            "title": metric.title,
            "samples": asdict(metric.estimate),
            "floor": metric.baseline and asdict(metric.baseline),
            "beyond_floor": metric.beyond_baseline,
        }
        for key, metric in metrics.items()
    }
