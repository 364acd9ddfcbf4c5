"""Draw a study's cases, and write its page and its key."""

import math
from pathlib import Path

import numpy as np

from unet3d.data.findings import show_shape
from unet3d.evaluation.reading import KEY, PAGE
from unet3d.evaluation.reading.cues import cues_of, telling_cues
from unet3d.evaluation.reading.key import Answer, Key, StudyCase, code_of
from unet3d.evaluation.scans import Scan
from unet3d.jobs.reading.sides import Sides
from unet3d.reports.pages import render_page
from unet3d.reports.viewer import grid_for_viewer, packed
from unet3d.runtime.console import progress_bar, say
from unet3d.runtime.errors import InputError
from unet3d.runtime.ownership import Ledger
from unet3d.runtime.seeding import numpy_generator

MOST_VOXELS = 100_000_000  # A browser holds the whole page in memory.
_USUAL_COUNT = 40
_FEWEST_FOR_CUES = 10


def _checked_count(sides: Sides, asked: int | None) -> int:
    shape = sides.geometry.shape
    fitting = MOST_VOXELS // math.prod(shape) // 2 * 2
    available = 2 * min(len(sides.real), len(sides.synthetic))
    count = asked or min(_USUAL_COUNT, available)
    if count > available:
        raise InputError(
            f"--count {count} needs {count // 2} patients and as many samples, and there are "
            f"{len(sides.real)} and {len(sides.synthetic)}. Add some, or give --count {available}."
        )
    if count > fitting:
        fix = f"Make several studies of --count {fitting}, from different folders"
        raise InputError(
            f"--count: {count} volumes of {show_shape(shape)} are more than the {MOST_VOXELS:,} "
            f"voxels that one page may hold. {fix if fitting else 'Crop the volumes'}."
        )
    return count


def _drawn(sides: Sides, count: int, seed: int) -> list[tuple[Answer, Scan]]:
    rng, cases = numpy_generator("reading", seed), list[tuple[Answer, Scan]]()
    both: dict[Answer, list[Scan]] = {"real": sides.real, "synthetic": sides.synthetic}
    for truth, scans in both.items():
        cases += [(truth, scans[at]) for at in rng.permutation(len(scans))[: count // 2]]
    return [cases[at] for at in rng.permutation(count)]


def write_study(sides: Sides, asked: int | None, seed: int, out: Path) -> None:
    geometry, count = sides.geometry, _checked_count(sides, asked)
    volumes, cases = [], list[StudyCase]()
    cues: dict[Answer, list[dict[str, float]]] = {"real": [], "synthetic": []}
    with progress_bar("Packing", count, "volume") as bar:
        for number, (truth, scan) in enumerate(_drawn(sides, count, seed), start=1):
            voxels = np.rint(scan.load()).clip(*geometry.window)
            volumes.append(packed(voxels))
            cases.append(StudyCase(number, code_of(volumes[-1]), truth, scan.name))
            cues[truth].append(cues_of(voxels, geometry.modality))
            bar.update()
    truths: dict[str, StudyCase] = {}
    for case in cases:
        if (twin := truths.setdefault(case.volume, case)).truth != case.truth:
            raise InputError(
                f"{twin.name} and {case.name} are the same volume, and one is in --real and one "
                "in --synthetic. Take it out of one."
            )
    key = Key(seed, cases, telling_cues(cues["real"], cues["synthetic"]))
    grid, ledger = grid_for_viewer(geometry), Ledger(out, "reading")
    # The key comes last, and marks a study as finished.
    ledger.write_text(
        out / PAGE, render_page("reading", "A blind reading", volumes=volumes, grid=grid)
    )
    ledger.write_text(out / KEY, key.as_text())
    for cue in key.cues:
        say(f"Warning: {cue}")
    if count < _FEWEST_FOR_CUES:
        say(f"Warning: with under {_FEWEST_FOR_CUES} volumes, a trivial cue can go unnoticed.")
    say(
        f"Give the readers {out / PAGE} alone ({(out / PAGE).stat().st_size / 1e6:.1f} MB). It "
        f"holds {count // 2} samples and {count // 2} real scans, so it is patient data. Keep "
        f"{out / KEY} from them."
    )
