"""Score every trained point, by the independent scorer and by our own evaluation, and plot them."""

import json
import runpy
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import write_results
from benchmarks.recipes.entries import COMMON, DATA, SHARED
from unet3d.config.data import preprocessing
from unet3d.config.load import load_config
from unet3d.data.formats.nifti import read_nifti
from unet3d.data.geometry.grid import on_grid
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.evaluation.scorecard import Scorecard
from unet3d.jobs.cohort import new_cohort, survey_data
from unet3d.reports.montage import display_window, montage
from unet3d.runtime.console import no_progress
from unet3d.runtime.heartbeat import Heartbeat

FINALISTS = ("classic", "monai", "fast", "clean", "latent")
_REAL = 64


class Judge:
    def __init__(self, data: str) -> None:
        config = load_config([*COMMON, *DATA[data]])
        cohort = new_cohort(config, survey_data(config, Heartbeat()))
        self.geometry = cohort.geometry(preprocessing(config.data))
        cases = [*cohort.training, *cohort.validation]
        self.scans = [Scan.cached(case, preprocessing(config.data).scale) for case in cases]
        self.volumes = [on_grid(scan.load()[None], self.geometry) for scan in self.scans[:_REAL]]
        self._meter = Scorecard(RealScans(self.geometry, self.scans[:_REAL]), 0)
        scorer = SHARED / "score.py"
        self._score = runpy.run_path(str(scorer))["score"] if scorer.exists() else None

    def __call__(self, samples: Path) -> dict[str, float]:
        """Kept beside the samples, since scoring takes seconds."""
        kept = samples.with_suffix(".json")
        if not kept.exists():
            volumes = np.concatenate(
                [read_nifti(each).voxels for each in sorted(samples.iterdir())]
            )
            volumes = volumes.astype(np.float32)
            real = np.stack([each.voxels[0] for each in self.volumes]).astype(np.float32)
            own = self._meter([Scan.held("", each) for each in volumes], [], no_progress)
            found = {"distance": own["distance"], "copies": own["copies"]}
            if self._score:
                found["score"] = self._score(real, volumes)["score"]
            kept.write_text(json.dumps(found))
        return json.loads(kept.read_text())


def _points(folder: Path, judge: Judge) -> list[dict]:
    points = []
    for record in sorted(folder.glob("*/*/*/point.json")):
        recipe, seed, seconds = record.parent.parts[-3:]
        for samples in sorted(record.parent.glob("samples*/")):
            place = {"recipe": recipe, "seed": int(seed), "seconds": int(seconds)}
            sampling = {"sampling": samples.name.removeprefix("samples").lstrip("-")}
            points.append(place | sampling | json.loads(record.read_text()) | judge(samples))
    return sorted(points, key=lambda each: (each["recipe"], each["seed"], each["seconds"]))


def _plot(results: dict[str, list[dict]], path: Path) -> None:
    figure = Figure((5 * len(results), 6), dpi=100, layout="constrained")
    rows = figure.subplots(2, len(results), squeeze=False, sharex=True)
    for column, (data, points) in zip(rows.T, results.items(), strict=True):
        curves = defaultdict(list)
        for each in (each for each in points if not each["sampling"]):
            curves[each["recipe"], each["seed"]].append(each)
        for axes, key in zip(column, ("score", "distance"), strict=True):
            for (recipe, seed), curve in curves.items():
                style = {"color": "0.8", "linewidth": 0.8, "zorder": 1}
                if recipe in FINALISTS:
                    style = {"color": f"C{FINALISTS.index(recipe)}", "marker": "o", "markersize": 3}
                    style["label"] = None if seed else recipe
                axes.loglog(
                    *zip(*((p["seconds"], p.get(key, np.nan)) for p in curve), strict=True), **style
                )
            axes.set(title=data, ylabel=f"{key} (lower is better)")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.set_yticks([], minor=True)
            axes.set_yticks(
                [tick for tick in (0.1, 0.3, 1, 2, 3, 5, 10, 20, 50) if tick < axes.get_ylim()[1]]
            )
        column[1].set_xticks((10, 20, 40, 80, 200, 400), ("10", "20", "40", "80", "200", "400"))
        column[1].set_xlabel("seconds of training")
    rows[0, -1].legend(frameon=False)
    figure.savefig(path)


def _picture(folder: Path, judge: Judge, path: Path) -> None:
    """Two volumes each: real, classic at the end, fast at a tenth and at the end, clean at half."""
    shown = (
        "classic/0/400/samples-ddpm-1000",
        *(f"{at}/samples" for at in ("fast/0/40", "fast/0/400", "clean/0/200")),
    )
    files = [file for each in shown for file in sorted(folder.glob(f"{each}/*.nii.gz"))[:2]]
    volumes = [*judge.volumes[:2], *map(read_nifti, files)]
    montage(volumes, display_window(judge.geometry), 120).save(path)


def report(out: Path, data_sets: Sequence[str]) -> None:
    results = {}
    for data in data_sets:
        judge = Judge(data)
        results[data] = _points(out / data, judge)
        _picture(out / data, judge, out / f"{data}.png")
        for point in results[data]:
            print(
                data,
                *(f"{k}={v:.2f}" if isinstance(v, float) else f"{k}={v}" for k, v in point.items()),
            )
    _plot(results, out / "recipes.png")
    write_results(out / "recipes.json", results)
