"""Judge a model that inserts lesions: gather real lesions, and inserted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unet3d.data.formats.files import stem_of
from unet3d.data.formats.records import labels_path_of, record_of
from unet3d.data.formats.volumes import read_volume
from unet3d.data.geometry.components import parts_in
from unet3d.data.geometry.grid import centred_affine, to_ras
from unet3d.data.modality import Units
from unet3d.data.preparation.cache import CachedCase
from unet3d.evaluation.report.report import GOOD_ENOUGH, MAY_SHARE, WHAT_NEXT, Answer, Report
from unet3d.evaluation.scans import evenly
from unet3d.jobs.drawing import sampled_with
from unet3d.jobs.evaluate.job import EvaluationOptions
from unet3d.jobs.evaluate.samples import require_made_by
from unet3d.jobs.trained_run import TrainedRun
from unet3d.kinds.lesions.crops import Crop
from unet3d.kinds.lesions.measures import central_voxel
from unet3d.kinds.lesions.metrics import JudgedLesion
from unet3d.kinds.lesions.pipeline import LesionPipeline
from unet3d.kinds.lesions.placement import Host, Insertion
from unet3d.kinds.lesions.report import lesion_report
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.steps import NoRoomError
from unet3d.pipeline.settings import SamplingSettings
from unet3d.runtime.console import progress_bar
from unet3d.runtime.devices import autocast
from unet3d.runtime.digests import weights_digest
from unet3d.runtime.errors import InputError
from unet3d.structs import Case, Volume

_MOST_CASES, _MOST_LESIONS_A_CASE = 64, 3


def _cases(run: TrainedRun) -> Sequence[CachedCase]:
    """Return the held-out cases, and then some that were trained on."""
    training = run.cohort.real_training
    chosen = [training[at] for at in evenly(len(training), _MOST_CASES)]
    return [*run.cohort.validation, *chosen][:_MOST_CASES]


def _host(case: CachedCase, pipeline: LesionPipeline) -> Host:
    values, labels = pipeline.scale.denormalise(case.load()), case.load_mask()
    assert labels is not None
    depth, height, width = case.spacing
    scan = Volume(values, centred_affine(pipeline.geometry.shape, (depth, height, width)))
    return Host(case.name, scan, Units(), labels[0], pipeline.library.labels)


def _patient(run: TrainedRun, case: str) -> str:
    return run.cohort.patients.get(case, case)


def real_lesions(run: TrainedRun, pipeline: LesionPipeline) -> list[JudgedLesion]:
    found, library = [], pipeline.library
    for case in _cases(run):
        host = _host(case, pipeline)
        parts = list(parts_in(host.labels == library.labels[library.name], (0, 0, 0)))
        for at in evenly(len(parts), _MOST_LESIONS_A_CASE):
            box, lesion = parts[at]
            voxel = central_voxel(lesion) + [span.start for span in box]
            crop = Crop.at(host.scan, host.labels, voxel)
            found.append(
                JudgedLesion.of(case.name, _patient(run, case.name), crop, pipeline.geometry)
            )
    if not any(found):
        raise InputError(f"No real scan of {run.path} has a {library.name} to compare with.")
    return list(filter(None, found))


def drawn_lesions(
    run: TrainedRun,
    pipeline: LesionPipeline,
    settings: SamplingSettings,
    count: int,
    precision: str,
) -> list[JudgedLesion]:
    """Insert into the run's own cases in turn. Those that have no room are passed over."""
    found, cases = [], _cases(run)
    with progress_bar("Inserting", count, "lesion") as bar:
        for index in range(count):
            case = cases[index % len(cases)]
            bar.update()
            try:
                placed = pipeline.prepare_in(_host(case, pipeline), Insertion(), settings, index)
            except NoRoomError:
                continue
            with autocast(pipeline.device, precision):
                (drawn,) = pipeline.generate(settings, [placed], [index])
            sample, centre = placed.restore(drawn), placed.record(drawn)["lesion"]["centre_mm"]
            assert sample.labels is not None
            crop = Crop.at_point(sample, sample.labels[0], centre)
            assert crop is not None
            found.append(
                JudgedLesion.of(case.name, _patient(run, case.name), crop, pipeline.geometry)
            )
    if not any(found):
        raise InputError(
            f"The scans of {run.path} have no room for a new lesion beside their own. Insert into "
            "others with `unet3d sample`, and give those samples as --synthetic."
        )
    return list(filter(None, found))


def _written_in(folder: Path) -> Iterator[tuple[Path, dict]]:
    for path in sorted([*folder.glob("[!.]*.nii*"), *folder.glob("imagesTr/[!.]*.nii*")]):
        if isinstance((record := record_of(path)).get("lesion"), dict):
            yield path, record


def written_lesions(run: TrainedRun, pipeline: LesionPipeline, folder: Path) -> list[JudgedLesion]:
    """Read the lesions that `unet3d sample` inserted, where their records say that they are."""
    found, geometry = [], pipeline.geometry
    cases = {Path(name).name: name for name in run.cohort.patients}
    written = list(_written_in(folder))
    samples = [Case(path.name, path) for path, _ in written]
    require_made_by(run, pipeline.unet, weights_digest(pipeline.unet), samples)
    for path, record in written:
        scan, labels = to_ras(read_volume(path)), to_ras(read_volume(labels_path_of(path))).voxels
        scan = Units.of(scan, geometry.modality).applied(scan)
        crop = None
        if labels.shape == scan.voxels.shape:
            crop = Crop.at_point(scan, np.asarray(labels[0]), record["lesion"]["centre_mm"])
        if crop is None:
            raise InputError(
                f"{labels_path_of(path)} has no lesion where its record says. Sample it again."
            )
        host = record["request"]["scan"]["name"]
        patient = _patient(run, cases.get(host, host))
        found.append(JudgedLesion.of(str(stem_of(path)), patient, crop, geometry))
    if not any(found):
        raise InputError(
            f"--synthetic: {folder} holds no NIfTI sample whose record names an inserted lesion. "
            "Give the --out of `unet3d sample`, with its folder records."
        )
    return list(filter(None, found))


def _answers(classifier: dict | None) -> list[Answer]:
    steps = ["Find out whether they help a segmenter, with `unet3d utility`."]
    if classifier is None:
        good = Answer(
            GOOD_ENOUGH, "It cannot be said yet", ["There are too few patients."], "unsure"
        )
        steps.insert(0, "Evaluate again with lesions in more patients.")
    elif classifier["tells_apart"]:
        text = "A classifier tells their edges from those of real lesions."
        good = Answer(GOOD_ENOUGH, "Not in place of real lesions", [text], "unsure")
    else:
        text = (
            "A classifier cannot tell their edges from real ones, which does not prove them alike."
        )
        good = Answer(GOOD_ENOUGH, "They are worth trying", [text], "good")
    text = "A lesion is inserted into a scan. If that is a patient's, so is the result."
    return [
        Answer(MAY_SHARE, "Only as the scans may be", [text], "bad"),
        good,
        Answer(WHAT_NEXT, "", steps),
    ]


def report_on(run: TrainedRun, pipeline: VolumePipeline, options: EvaluationOptions) -> Report:
    assert isinstance(pipeline, LesionPipeline)
    settings, precision = options.prepare(run, pipeline)
    measured = run.measured(pipeline.unet)
    if options.synthetic:
        inserted = written_lesions(run, pipeline, options.synthetic)
    else:
        inserted = drawn_lesions(run, pipeline, settings, options.count_for(pipeline), precision)
        measured["samples"] = sampled_with(settings, precision)
    real, geometry = real_lesions(run, pipeline), pipeline.geometry
    report = lesion_report(real, inserted, geometry, str(run.path), measured, options.shareable)
    return replace(report, answers=_answers(report.as_json()["classifier"]))
