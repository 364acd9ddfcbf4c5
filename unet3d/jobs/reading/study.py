"""Write a study's page and its key."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from unet3d.evaluation.reading import KEY, PAGE
from unet3d.evaluation.reading.common_grid import CommonGrid
from unet3d.evaluation.reading.cues import cues_of, telling_cues
from unet3d.evaluation.reading.key import Answer, Key, StudyCase, code_of
from unet3d.jobs.reading.draw import draw_cases
from unet3d.jobs.reading.sides import Sides
from unet3d.reports.pages import render_page
from unet3d.reports.viewer import grid_for_viewer, packed
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.seeding import numpy_generator

_FEWEST_FOR_CUES = 10


def write_study(sides: Sides, asked: int | None, seed: int, out: Path) -> None:
    rng = numpy_generator("reading", seed)
    real, synthetic = draw_cases(sides, asked, rng)
    common, drawn = CommonGrid.of(real, synthetic), [*real, *synthetic]
    shape, spacing = tuple(common.shape.tolist()), tuple(common.spacing.tolist())
    geometry, count = replace(sides.geometry, shape=shape, spacing=spacing), len(drawn)
    volumes, cases = [], list[StudyCase]()
    cues: dict[Answer, list[dict[str, float]]] = {"real": [], "synthetic": []}
    with progress_bar("Packing", count, "volume") as bar:
        for number, at in enumerate(rng.permutation(count), start=1):
            truth: Answer = "real" if at < len(real) else "synthetic"
            voxels = np.rint(common.place(drawn[at])).clip(*geometry.window)
            volumes.append(packed(voxels))
            cases.append(StudyCase(number, code_of(volumes[-1]), truth, drawn[at].name))
            cues[truth].append(cues_of(voxels, geometry.modality))
            bar.update()
    key = Key(seed, cases, telling_cues(cues["real"], cues["synthetic"]))
    grid, ledger = grid_for_viewer(geometry), Ledger(out, "reading")
    # The key comes last, and marks a study as finished.
    ledger.write_text(
        out / PAGE, render_page("reading", "A blind reading", volumes=volumes, grid=grid)
    )
    ledger.write_text(out / KEY, key.as_text())
    for remark in common.remarks():
        say(remark)
    for cue in key.cues:
        say(f"Warning: {cue}")
    if count < _FEWEST_FOR_CUES:
        say(f"Warning: with under {_FEWEST_FOR_CUES} volumes, a trivial cue can go unnoticed.")
    say(
        f"Give the readers {out / PAGE} alone ({(out / PAGE).stat().st_size / 1e6:.1f} MB). It "
        f"holds {count // 2} samples and {count // 2} real scans, so it is patient data. Keep "
        f"{out / KEY} from them."
    )
