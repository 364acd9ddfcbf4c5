"""The report on a model that inserts lesions: its lesions beside real ones."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from PIL import Image

from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.statistics import Estimate, median_of
from unet3d.evaluation.report.report import Picture, Report, Section, Table, settings_section
from unet3d.evaluation.scans import evenly
from unet3d.kinds.lesions.metrics import JudgedLesion, classifier_test
from unet3d.kinds.lesions.pictures import lesion_row, lesion_window, stacked
from unet3d.origin import Origin
from unet3d.structs import Geometry, Modality

_SHOWN = 6


def _picture(caption: str, lesions: Sequence[JudgedLesion], modality: Modality) -> Picture:
    def row(lesion: JudgedLesion) -> Image.Image:
        volume, mask = lesion.crop.volume, lesion.crop.lesion
        window = lesion_window(volume.voxels[0], mask, modality)
        return lesion_row(f"{lesion.name}: {lesion.measures.ml:.3g} ml", [volume], mask, window)

    def draw() -> Image.Image:
        return stacked([row(lesions[at]) for at in evenly(len(lesions), _SHOWN)])

    return Picture(caption, draw, [Origin()])


def _median(lesions: Sequence[JudgedLesion], key: str) -> Estimate:
    patients = [lesion.patient for lesion in lesions]
    return median_of([getattr(lesion.measures, key) for lesion in lesions], patients)


def lesion_report(
    real: Sequence[JudgedLesion],
    inserted: Sequence[JudgedLesion],
    geometry: Geometry,
    source: str,
    settings: Mapping[str, Any],
    shareable: bool,
) -> Report:
    unit, sides = geometry.modality.unit, {"real": real, "inserted": inserted}
    titles = {
        "ml": "Volume (ml)",
        "contrast": f"Contrast ({unit})",
        "noise_ratio": "Noise inside over noise outside",
        "sharpness": f"Sharpness of the edge ({unit}/mm)",
    }
    medians = {key: {name: _median(side, key) for name, side in sides.items()} for key in titles}
    rows = [[titles[key], *map(str, medians[key].values())] for key in titles]
    test = classifier_test(real, inserted)
    findings = [
        f"These are medians of {len(real)} real and {len(inserted)} inserted lesions.",
        str(test) if test else f"The classifier test needs {FEWEST_PATIENTS} patients a side.",
    ]
    record = {key: {name: asdict(each) for name, each in medians[key].items()} for key in titles}
    figures = Section(
        "Lesions",
        findings=findings,
        text="The intervals are over patients. The classifier sees patches across the lesions' "
        "edges, so it may also tell them apart by where they lie.",
        tables=[Table(["", "Real", "Inserted"], rows, is_summary=True)],
        pictures=[
            _picture(f"{name.capitalize()} lesions", side, geometry.modality)
            for name, side in sides.items()
        ],
        record={"lesions": record, "classifier": test and test.as_json()},
    )
    counts = {name: len(side) for name, side in sides.items()}
    sections = [figures, settings_section(settings, geometry=asdict(geometry), counts=counts)]
    return Report("Evaluation", sections, source, is_shareable=shareable)
