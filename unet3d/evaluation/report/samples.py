"""The report on a set of samples: whether they look real, vary, and copy no patient."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from unet3d.data.findings import show_shape
from unet3d.evaluation.conclusion import conclusion
from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.fidelity import FEWEST_SCANS
from unet3d.evaluation.privacy.shareable import showable
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.autoencoder import autoencoder_section
from unet3d.evaluation.report.copies import memorisation_section, sending_section
from unet3d.evaluation.report.metric_table import metric_record, metric_table
from unet3d.evaluation.report.paper_table import standard_section
from unet3d.evaluation.report.pictures import (
    patient_sheet,
    scan_sheet,
)
from unet3d.evaluation.report.report import Picture, Report, Section, Table, settings_section

VERDICTS = "Verdicts"  # A model card leaves this section out.
_FEW = 16


def _verdicts(found: Measurements, shareable: bool) -> Section:
    verdicts = found.verdicts()
    record = {
        "conclusion": asdict(conclusion(found, not shareable)),
        "verdicts": [asdict(verdict) for verdict in verdicts],
    }
    return Section(VERDICTS, findings=[verdict.text for verdict in verdicts], record=record)


def _samples(found: Measurements, shareable: bool) -> Section:
    evaluated, real = found.evaluated, found.evaluated.real
    samples, pictures = evaluated.synthetic, []
    if shareable:
        samples = showable(samples, found.copies)
    if samples:
        labels = evaluated.synthetic_labels or real.labels
        pictures.append(scan_sheet("Synthetic", samples, real.geometry, labels, not shareable))
    pictures.append(scan_sheet("Real", real.training, real.geometry, real.labels))
    return Section("Samples", pictures=pictures)


def _history(found: Measurements) -> Section:
    history = found.evaluated.history
    chart = Picture("Distance, variety and copies by step", partial(charts.history, history), ())
    return Section(
        "Over training",
        text="The best checkpoint has the lowest score among those that do not copy.",
        pictures=[chart] if history.points else [],
        record={"history": history.points},
    )


def _score_in_words(found: Measurements) -> str:
    if not found.scores:
        return f"Fidelity and diversity need {FEWEST_SCANS} real scans and as many samples."
    scores = found.scores
    text = (
        f"Score {scores['score']:.2f} (0 is best), from a distance of {scores['distance']:.2f} and "
        f"a variety of {scores['variety']:.2f}. {found.beyond_baseline} of {len(found.fidelity)} "
        "fidelity metrics are beyond what real scans show among themselves."
    )
    if min(len(side["layout"]) for side in found.described.values()) < _FEW:
        text += f" With under {_FEW} scans a side, poor samples can pass too."
    return text


def _fidelity(found: Measurements) -> Section:
    tissues, classifier = found.tissue_shares(), found.classifier
    real, synthetic = tissues["real"], tissues["synthetic"]
    tables, pictures = [metric_table("Fidelity", found.fidelity, found.has_enough)], []
    if found.fidelity:
        rows = [[name, str(real[name]), str(synthetic[name])] for name in real]
        tables.append(Table(["Voxels (%)", "Real", "Samples"], rows))
        pictures.append(Picture("Histograms", partial(charts.histogram, found), ()))
    if "spectrum" in found.fidelity:
        pictures.append(Picture("Noise power spectra", partial(charts.spectrum, found), ()))
    too_few = f"The classifier needs {FEWEST_PATIENTS} patients and samples."
    return Section(
        "Fidelity",
        findings=[str(classifier or too_few), _score_in_words(found)],
        tables=tables,
        pictures=pictures,
        record={
            "score": found.scores.get("score"),
            "classifier": classifier and classifier.as_json(),
            "fidelity": metric_record(found.fidelity),
            "tissue_percent": {
                side: {name: asdict(share) for name, share in shares.items()}
                for side, shares in tissues.items()
            },
        },
    )


def _diversity(found: Measurements) -> Section:
    caveat = (
        "These samples follow masks or scans, and owe part of their quality, their variety and any "
        "likeness to a patient to those."
    )
    return Section(
        "Diversity",
        findings=[caveat] if found.evaluated.follows_inputs else [],
        tables=[metric_table("Diversity", found.diversity, found.has_enough)],
        record={"diversity": metric_record(found.diversity)},
    )


def _label_values(found: Measurements) -> Section:
    rows, record = [], {}
    for name, sides in found.by_label.items():
        real, synthetic = sides["real"], sides["synthetic"]
        rows.append([name, str(real), str(synthetic), f"{synthetic.value - real.value:+.0f}"])
        record[name] = {"real": asdict(real), "synthetic": asdict(synthetic)}
    header = [f"Mean {found.unit} under", "Real", "Samples", "Difference"]
    return Section(
        "Agreement with the labels",
        tables=[Table(header, rows, is_summary=True)],
        record={f"{found.unit.lower()}_by_label": record},
    )


def _anatomy_cells(summary: Mapping[str, Any]) -> list[str]:
    shares = [summary[key] for key in ("present", "in_one_piece", "on_its_side")]
    volume = f"{summary['millilitres']['value']:.1f}" if summary["millilitres"] else "-"
    return [*("-" if share is None else f"{share:.0%}" for share in shares), volume]


def _anatomy(found: Measurements) -> Section:
    heading, anatomy = "Anatomy of the labels", found.anatomy
    if anatomy is None:
        return Section(heading, record={"anatomy": None})
    rows = []
    for name, sides in anatomy.by_label().items():
        cells = zip(_anatomy_cells(sides["synthetic"]), _anatomy_cells(sides["real"]), strict=True)
        rows.append([name, *map(" / ".join, cells)])
    return Section(
        heading,
        findings=[str(anatomy)],
        text="Each cell gives the samples first, and then the real cases.",
        tables=[
            Table(["Label", "Present", "In one piece", "On its side", "Mean volume (ml)"], rows)
        ],
        record={"anatomy": anatomy.as_json()},
    )


def _denoising(found: Measurements) -> Section:
    heading, denoising = "Why is it noise?", found.evaluated.denoising
    if denoising is None:
        return Section(heading, record={"denoising": None})
    geometry, original = found.evaluated.real.geometry, denoising.original
    noised = f"A real scan, then noised to timesteps {', '.join(map(str, denoising.timesteps))}"
    denoised = "The same, denoised in one step"
    curves = {"timesteps": denoising.timesteps, f"error_{found.unit.lower()}": denoising.curves}
    return Section(
        heading,
        text="A trained model is below the linear filter. Validation far above training is "
        "overfitting. Raw weights far below training mean that the EMA lags.",
        pictures=[
            Picture(
                "Denoising error by timestep", partial(charts.errors, denoising, found.unit), ()
            ),
            patient_sheet(noised, [original, *denoising.noisy], geometry),
            patient_sheet(denoised, [original, *denoising.reconstructed], geometry),
        ],
        record={"denoising": curves},
    )


def sample_report(found: Measurements, shareable: bool) -> Report:
    evaluated, real = found.evaluated, found.evaluated.real
    geometry, reconstruction = real.geometry, evaluated.reconstruction
    counts = {
        "training": len(real.training),
        "held_out": len(real.held_out),
        "synthetic": len(evaluated.synthetic),
    }
    no_autoencoder = Section("The autoencoder", record={"autoencoder": None})
    sending = sending_section(found, shareable)
    sections = [
        _verdicts(found, shareable),
        sending,
        _samples(found, shareable),
        _history(found),
        _fidelity(found),
        _diversity(found),
        autoencoder_section(reconstruction) if reconstruction else no_autoencoder,
        _label_values(found),
        _anatomy(found),
        memorisation_section(found, shareable),
        _denoising(found),
        settings_section(evaluated.settings, geometry=asdict(geometry), counts=counts),
        standard_section(found.standard, geometry, shareable),
    ]
    summary = (
        f"{counts['synthetic']} samples against {counts['training']} training and "
        f"{counts['held_out']} held-out scans, at {show_shape(geometry.shape)} within "
        f"{geometry.window[0]:g} to {geometry.window[1]:g} {found.unit}."
    )
    opening = f"{conclusion(found, not shareable).text} {sending.text}".strip()
    return Report("Evaluation", sections, evaluated.source, summary, shareable, opening)
