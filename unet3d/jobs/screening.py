"""A run's screen for copies, which knows every patient that the run knows."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.stored import SPLIT, read_split, scan_digest
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.jobs.drawing import draw_samples
from unet3d.jobs.trained_run import TrainedRun
from unet3d.jobs.training_scans import lineage
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import mark_as_copying, read_index
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import say
from unet3d.runtime.errors import InputError
from unet3d.runtime.folders import FolderLock
from unet3d.runtime.layer_heartbeat import beating

_CONTROLS = 4


def _remaining_cohort(run: TrainedRun) -> tuple[Cohort, bool]:
    """Return the run's scans as they are now, and whether they are all as they were."""
    try:
        return run.cohort, run.knows_every_case
    except InputError:
        if not (run.folder / SPLIT).is_file():
            raise
        found, split = run.survey, run.matched.split
        if not (cases := [case for name, case in found.cached.items() if name in split.training]):
            raise
        others = [case for name, case in found.cached.items() if name not in split.training]
        return Cohort(cases, others, patients=found.group_names()), False


def known_patients(run: TrainedRun) -> RealScans:
    """Return the run's scans, and any others of the runs that it builds on."""
    cohort, is_complete = _remaining_cohort(run)
    real = RealScans.of(cohort, run.settings)
    known = {scan_digest(case.digest) for case in (*cohort.training, *cohort.validation)}
    runs, gap = lineage(run.folder) if (run.folder / SPLIT).is_file() else ([], None)
    further, is_complete = list(real.further), is_complete and gap is None
    for folder in runs[1:]:
        if set(map(scan_digest, read_split(folder).training.values())) <= known:
            continue
        earlier = TrainedRun(folder, None, None, run.heartbeat, run.trust_remote_code)
        try:
            theirs, is_whole = _remaining_cohort(earlier)
        except InputError:
            is_complete = False
            continue
        is_complete &= is_whole
        for case in (*theirs.real_training, *theirs.validation):
            if scan_digest(case.digest) not in known:
                known.add(scan_digest(case.digest))
                scan = Scan.cached(case, earlier.settings.scale)
                further.append(replace(scan, name=f"{case.name} of {folder.name}"))
    return replace(real, further=further, is_complete=is_complete)


def _controls(
    run: TrainedRun, pipeline: VolumePipeline, settings: SamplingSettings, precision: str
) -> list[Scan]:
    """Return samples for held-out patients' masks, which show the likeness that a mask explains."""
    cohort, _ = _remaining_cohort(run)
    conditioner = pipeline.denoiser.conditioner
    if not (conditioner.follows_images and conditioner.generates_whole_scans):
        return []
    cases = cohort.examples(cohort.validation)[:_CONTROLS] if cohort.vocabulary.reads else []
    with beating(run.heartbeat, "sample"):
        samples = draw_samples(cohort, pipeline, settings, cases, len(cases), precision)
    return [replace(s, name=case.name, group=None) for s, case in zip(samples, cases, strict=True)]


def screen_of(
    run: TrainedRun,
    pipeline: VolumePipeline,
    settings: SamplingSettings,
    precision: str,
    is_main: bool = True,
) -> MemorisationCheck:
    """Raise an `InputError` if none of the run's scans can be had."""
    real = known_patients(run)
    if not real.is_complete and is_main:
        say("Warning: some scans that the model learnt from are gone, and are not screened for.")
    base = pipeline.pipelines[0].geometry if len(pipeline.pipelines) > 1 else None
    store = run.folder if (run.folder / SPLIT).is_file() else None
    beat = partial(run.heartbeat.beat, "data", "preparing the screen for copies")
    margin = pipeline.pipelines[0].screen_margin
    screen = MemorisationCheck.of(real, base, store, beat, is_main, margin)
    return replace(screen, draw_controls=partial(_controls, run, pipeline, settings, precision))


def note_copying(run: TrainedRun, pipeline: VolumePipeline) -> None:
    """Have the run's model say that it copies, if it is as far trained as `pipeline`."""
    model = run.folder / "model"
    # A run that is training holds the lock, and watches itself. One may also be read-only.
    with suppress(InputError, OSError):
        if (read_index(model)["step"] or 0) >= (pipeline.config["step"] or 0):
            with FolderLock(run.folder, "RUN"):
                mark_as_copying(model)
