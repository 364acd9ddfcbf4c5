"""The report on a set of samples: whether they look real, vary, and copy no patient."""

from dataclasses import asdict
from functools import partial

from unet3d.data.findings import show_shape
from unet3d.evaluation.conclusion import conclusion
from unet3d.evaluation.measurements import Measurements
from unet3d.evaluation.metrics.classifier import FEWEST_PATIENTS
from unet3d.evaluation.metrics.difference import FALSE_ALARMS
from unet3d.evaluation.metrics.fidelity import FEWEST_SCANS
from unet3d.evaluation.privacy.shareable import showable
from unet3d.evaluation.report import charts
from unet3d.evaluation.report.answers import answers
from unet3d.evaluation.report.autoencoder import autoencoder_section
from unet3d.evaluation.report.copies import memorisation_section, sending_section
from unet3d.evaluation.report.figure_files import PaperFigure
from unet3d.evaluation.report.labels import anatomy_section, label_fit_section, label_values_section
from unet3d.evaluation.report.metric_table import BASELINES, metric_record, metric_table
from unet3d.evaluation.report.paper import paper_section
from unet3d.evaluation.report.pictures import patient_sheet, scan_sheet
from unet3d.evaluation.report.plates import sides_plate
from unet3d.evaluation.report.report import Report, Section, Table, settings_section

VERDICTS = "Diagnosis"  # A model card leaves this section out.
_FEW = 16
_FIDELITY = (
    "Lower is better. The histogram distance is how far the voxels' values would have to move, on "
    "average, to match real ones. The noise spectrum is the strength of noise from coarse to fine. "
    "The step between slices is the mean change from one to the next."
)
_VARIETY = "Variety is how much two samples differ, over how much two patients do."


def _verdicts(found: Measurements, shareable: bool) -> Section:
    verdicts, history = found.verdicts(), found.evaluated.history
    record = {
        "conclusion": asdict(conclusion(found, not shareable)),
        "verdicts": [asdict(verdict) for verdict in verdicts],
        "history": history.points,
    }
    chart = charts.picture("Distance, variety and copies by step", partial(charts.history, history))
    text = (
        "Training estimates the score from a few samples at each validation, so its figures are "
        "rougher than this report's. The best checkpoint has the lowest among those that do not "
        "copy."
    )
    return Section(
        VERDICTS,
        findings=[verdict.text for verdict in verdicts],
        text=text if history.points else "",
        pictures=[chart] if history.points else [],
        record=record,
    )


def _samples(found: Measurements, shareable: bool) -> Section:
    evaluated, real = found.evaluated, found.evaluated.real
    samples, pictures = evaluated.synthetic, []
    if shareable:
        samples = showable(samples, found.copies)
    if samples:
        labels = evaluated.sample_labels
        pictures.append(scan_sheet("Synthetic", samples, real.geometry, labels, not shareable))
    pictures.append(scan_sheet("Real", real.training, real.geometry, real.labels))
    sides = {"Real": () if shareable else evaluated.real_scans, "Synthetic": samples}
    figures = sides_plate(sides, real.geometry) if found.fidelity else []
    return Section("Samples", pictures=pictures, figures=figures)


def _curves(found: Measurements) -> Section:
    """The charts as files. With too few scans, they would not do for a paper."""
    evaluated = found.evaluated
    drawn = {"histogram": partial(charts.histogram, found), "copies": partial(charts.ratios, found)}
    if "spectrum" in found.fidelity:
        drawn["noise-spectrum"] = partial(charts.spectrum, found)
    if evaluated.history.points:
        drawn["training"] = partial(charts.history, evaluated.history)
    if evaluated.denoising:
        drawn["denoising"] = partial(charts.errors, evaluated.denoising, found.unit)
    figures = [PaperFigure(name, draw) for name, draw in drawn.items()]
    return Section("Curves", figures=figures if found.has_enough else [])


def _score_in_words(found: Measurements) -> str:
    if not (scores := found.scores):
        return f"Fidelity and diversity need {FEWEST_SCANS} real scans and as many samples."
    text = (
        f"The score of {scores['score']:.2f} (0 is best) is the sum of {scores['distance']:.2f} "
        "for the distance from real scans in texture and coarse anatomy, and "
        f"{scores['score'] - scores['distance']:.2f} for a lack of variety."
    )
    if min(len(side["layout"]) for side in found.described.values()) < _FEW:
        text += f" With under {_FEW} scans a side, poor samples can pass too."
    return text


def _fidelity(found: Measurements) -> Section:
    tissues, classifier = found.tissue_shares(), found.classifier
    real, synthetic = tissues["real"], tissues["synthetic"]
    tables, pictures = (
        [metric_table("Fidelity", found.fidelity, f"{_FIDELITY} {BASELINES}", found.has_enough)],
        [],
    )
    if found.fidelity:
        rows = [[name, str(real[name]), str(synthetic[name])] for name in real]
        tables.append(Table(["Voxels (%)", "Real", "Samples"], rows))
        pictures.append(charts.picture("Histograms", partial(charts.histogram, found)))
    if "spectrum" in found.fidelity:
        pictures.append(charts.picture("Noise power spectra", partial(charts.spectrum, found)))
    too_few = f"The classifier needs {FEWEST_PATIENTS} patients and samples."
    return Section(
        "Likeness to real scans",
        findings=[str(classifier or too_few), _score_in_words(found)],
        tables=tables,
        pictures=pictures,
        record={
            "score": found.scores.get("score"),
            "differences": {"found_in": found.differences, "false_alarm_rate": FALSE_ALARMS},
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
        "Variety",
        findings=[caveat] if found.evaluated.follows_inputs else [],
        tables=[metric_table("Diversity", found.diversity, _VARIETY, found.has_enough)],
        record={"diversity": metric_record(found.diversity)},
    )


def _denoising(found: Measurements) -> Section:
    heading, denoising = "How well it removes noise", found.evaluated.denoising
    if denoising is None:
        return Section(heading, record={"denoising": None})
    geometry, original = found.evaluated.real.geometry, denoising.original
    noised = f"A real scan, then noised to timesteps {', '.join(map(str, denoising.timesteps))}"
    denoised = "The same, denoised in one step"
    curves = {"timesteps": denoising.timesteps, f"error_{found.unit.lower()}": denoising.curves}
    return Section(
        heading,
        text="Real scans are given more noise at each timestep, and the model removes it in one "
        "step. A trained model does better than a plain linear filter. If held-out scans "
        "(validation) fare far worse than training scans, it overfits. Samples come from a moving "
        "average of the weights (EMA), which lags if the raw weights do far better.",
        pictures=[
            charts.picture(
                "Denoising error by timestep", partial(charts.errors, denoising, found.unit)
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
    shown = _samples(found, shareable)
    patients = [memorisation_section(found, shareable), sending_section(found, shareable)]
    sections = [
        *([*patients, shown] if found.copies.flagged or found.held_back else [shown, *patients]),
        _fidelity(found),
        _diversity(found),
        label_fit_section(found),
        anatomy_section(found),
        label_values_section(found),
        _verdicts(found, shareable),
        autoencoder_section(reconstruction) if reconstruction else no_autoencoder,
        _denoising(found),
        settings_section(evaluated.settings, geometry=asdict(geometry), counts=counts),
        paper_section(found, shareable),
        _curves(found),
    ]
    summary = (
        f"{counts['synthetic']} samples against {counts['training']} training and "
        f"{counts['held_out']} held-out scans, at {show_shape(geometry.shape)} within "
        f"{geometry.window[0]:g} to {geometry.window[1]:g} {found.unit}."
    )
    return Report(
        "Evaluation",
        sections,
        evaluated.source,
        summary,
        shareable,
        answers=answers(found, shareable),
    )
