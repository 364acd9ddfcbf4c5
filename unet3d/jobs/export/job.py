"""Write one checkpoint as a model, measure what was written, and describe it."""

from dataclasses import dataclass
from pathlib import Path

from unet3d.evaluation.report.copies import is_memorising, screen_finding
from unet3d.jobs.evaluate.job import NO_NETWORK, EvaluationOptions
from unet3d.jobs.export.card import model_card
from unet3d.jobs.export.licences import HUB_LICENCES
from unet3d.jobs.trained_run import TrainedRun
from unet3d.model_kind import kind_of_model
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.export import INDEX, forget_paths, mark_as_copying
from unet3d.runtime.atomic import write_text
from unet3d.runtime.errors import InputError
from unet3d.runtime.outputs import new_folder
from unet3d.training.checkpointer import save_sealed


@dataclass(frozen=True)
class ExportOptions(EvaluationOptions):
    """Named as the flags of `unet3d export` are."""

    extractor: str | None = NO_NETWORK  # An export downloads nothing.
    fp16: bool = False
    license: str | None = None
    anatomy: str | None = None
    no_evaluation: bool = False
    allow_copies: bool = False


def _halve(pipeline: VolumePipeline) -> None:
    """Convert only the weights to fp16. Buffers and any autoencoder are small, and stay."""
    networks = [network for each in pipeline.pipelines for network in (each.unet, each.guide)]
    for network in filter(None, networks):
        for name, weight in network.named_parameters():
            weight.data = weight.data.half()
            if not weight.isfinite().all():
                raise InputError(f"--fp16: the weight {name} is too large for fp16. Leave it out.")


def _refusal(path: Path, evidence: str) -> InputError:
    return InputError(
        f"The model in {path} holds patients, so it is not exported. {evidence} Choose an earlier "
        "--checkpoint, or train again on more scans or for fewer steps. --allow-copies exports it "
        "all the same, marked as patient data."
    )


def export(path: Path, out: Path, options: ExportOptions) -> str:
    """Return a summary. `out` must be empty, and stay so until the model is whole."""
    with new_folder(out, "export", last=INDEX) as staged:
        return _export(path, staged, out, options)


def _export(path: Path, staged: Path, out: Path, options: ExportOptions) -> str:
    trusted = options.trust_remote_code
    run = TrainedRun(path, options.checkpoint, options.real, trust_remote_code=trusted)
    pipeline = run.pipeline()
    if pipeline.config["step"] is None and run.opened:
        pipeline.note_step(run.opened.step, pipeline.config["copies"])
    if pipeline.copies and not options.allow_copies:
        raise _refusal(path, "It was seen to copy its scans.")
    if not options.no_evaluation:
        try:
            _ = run.cohort
        except InputError as error:
            raise InputError(f"{error}\nOr export without figures, by --no-evaluation.") from None
    if options.fp16:
        _halve(pipeline)
    pipeline.remove_patient_data()
    save_sealed(pipeline, staged)
    forget_paths(staged)
    written = TrainedRun(staged, trust_remote_code=trusted).pipeline()
    report = None if options.no_evaluation else kind_of_model(written).report(run, options, written)
    makes_scans = written.denoiser.conditioner.generates_whole_scans
    if report and makes_scans and is_memorising(report):
        if not options.allow_copies:
            raise _refusal(path, str(screen_finding(report)))
        mark_as_copying(staged)
        written.register_to_config(copies=True)
    described = (options.license, options.anatomy, options.fp16)
    write_text(staged / "README.md", model_card(run, written, report, *described))
    step = written.config["step"]
    lines = [f"Exported {f'step {step:,}' if step else 'the model'} to {out}. Read its README.md."]
    if report and (screened := screen_finding(report)):
        lines.append(screened)
    else:
        lines.append("Warning: the model was not screened for copies of its training scans.")
    if written.copies:
        lines.append("The model copies its training scans, so it and its samples are patient data.")
    if options.license is None:
        lines.append("No licence is named, so others may not use it. Name one with --license.")
    elif options.license not in HUB_LICENCES:
        lines.append(
            f"{options.license} is not among the licences that the hub is known to take, so the "
            "card calls it `other`. Add its text as the file LICENSE."
        )
    return "\n".join(lines)
