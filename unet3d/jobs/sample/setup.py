"""Set a sampling job up under the watchdog, run it, and take it down."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.config.writers import make_writer
from unet3d.data.formats.records import SUBFOLDERS
from unet3d.data.numbers import parse_number
from unet3d.diffusion.conditions.base import Conditioner
from unet3d.jobs.sample.anonymity import anonymised
from unet3d.jobs.sample.gate import ADVICE, Gate
from unet3d.jobs.sample.job import SamplingJob
from unet3d.jobs.sample.records import SampleRecords
from unet3d.jobs.sample.requests import SampleRequest, list_requests, named_for
from unet3d.jobs.screening import known_patients, note_copying, screen_of
from unet3d.jobs.trained_run import TrainedRun, run_folder_of
from unet3d.jobs.training_scans import training_scans
from unet3d.model_kind import kind_of_model
from unet3d.models.kernels import switch
from unet3d.pipeline import VolumePipeline
from unet3d.pipeline.inputs.prompt import Prompt
from unet3d.runtime.devices import DTYPES, capability_of, choose_device, choose_precision
from unet3d.runtime.errors import InputError, explained
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.outputs import claim_folder
from unet3d.runtime.watchdog.client import Watchdog
from unet3d.structs import Kind

_JOIN_SECONDS = 120


@dataclass(frozen=True)
class SamplingOptions:
    """Named as the flags of `unet3d sample` are."""

    out: Path
    format: str
    overwrite: bool
    seed: int
    steps: int | None
    sampler: str | None
    guidance: float | None
    autoguidance: float | None
    strength: float
    device: str
    precision: str
    batch_size: int
    withhold_copies: bool
    allow_copies: bool
    anonymous: bool
    drop_implausible: bool
    count: int | None
    uncertainty: bool


def _typed(asked: Prompt, conditioner: Conditioner) -> Prompt:
    """Only the model knows whether the text after --input is a path, a number or a class."""
    inputs = dict(asked.inputs)
    for name in inputs.keys() & set(conditioner.needs):
        kind = conditioner.kind_of(name)
        if kind.is_spatial:
            inputs[name] = Path(inputs[name]).expanduser()
        elif kind == Kind.NUMBER:
            inputs[name] = parse_number("--input", name, inputs[name])
    return replace(asked, inputs=inputs)


def _check_options(
    options: SamplingOptions, pipeline: VolumePipeline, requests: Sequence[SampleRequest]
) -> None:
    keeps_scans = kind_of_model(pipeline).sampling_job().keeps_scans
    if keeps_scans and (options.withhold_copies or options.uncertainty):
        raise InputError(
            "Each sample of this model is a patient's scan, changed in a place of its own. Leave "
            "--withhold-copies and --uncertainty out."
        )
    if pipeline.copies and not options.allow_copies:
        raise InputError(f"The model was seen to copy its scans, so it draws patients. {ADVICE}")
    if options.drop_implausible and not pipeline.denoiser.conditioner.gives_labels:
        raise InputError("--drop-implausible needs a mask or joint model. Leave it out.")
    if options.uncertainty and not (requests[0].files and (options.count or 1) > 1):
        raise InputError("--uncertainty needs inputs, as from --sources, and --count 2 or more.")
    if options.uncertainty and pipeline.denoiser.objective.is_regression:
        raise InputError(
            "--uncertainty needs a diffusion model, since a regressor always gives the same "
            "result. Leave it out."
        )
    unlabelled = [request.stem for request in requests if not request.has_labels]
    if options.format == "nnunet" and 0 < len(unlabelled) < len(requests):
        raise InputError(
            f"--format nnunet needs labels for every sample, and the input of {unlabelled[0]} has "
            "none. Leave that input out, or use another --format."
        )


def _make_job(
    trained: TrainedRun,
    asked: Prompt,
    options: SamplingOptions,
    device: torch.device,
    precision: str,
    heartbeat: Heartbeat,
    is_main: bool,
) -> tuple[SamplingJob, Sequence[SampleRequest]]:
    heartbeat.beat("load", str(trained.path))
    pipeline = trained.pipeline().to(device)
    for each in pipeline.pipelines:
        require_convolutions(device, precision, each.unet, backward=False)
    conditioner = pipeline.denoiser.conditioner
    settings = pipeline.sampling_settings(
        options.seed,
        options.steps,
        options.sampler,
        options.guidance,
        options.strength,
        options.autoguidance,
        extends=bool(asked.extension),
    )
    prompt = _typed(asked, conditioner)
    requests: Sequence[SampleRequest] = list_requests(
        prompt, options.count, options.seed, options.out
    )
    job_class = kind_of_model(pipeline).sampling_job()
    requests, vocabulary, notices = job_class.labelled(requests, pipeline, heartbeat)
    _check_options(options, pipeline, requests)
    writer = make_writer(options.format, options.out, vocabulary)
    requests = named_for(writer, requests)
    writer.learnt_from = training_scans(trained)
    writer.spacing, writer.heartbeat = pipeline.geometry.spacing, heartbeat
    writer.is_clipped = not job_class.keeps_scans
    writer.channels = pipeline.preprocessing.modalities
    job = job_class(
        pipeline,
        settings,
        SampleRecords(writer),
        Gate(
            partial(screen_of, trained, pipeline, settings, precision, is_main),
            pipeline.geometry.shape,
            options.withhold_copies,
            options.allow_copies,
        ),
        trained.anatomy_check() if options.drop_implausible else None,
        options.batch_size,
        precision,
        options.overwrite,
        options.uncertainty,
        trained.identity,
        partial(note_copying, trained, pipeline),
        notices,
        heartbeat,
    )
    if options.withhold_copies or trained.root:  # A --real that is wrong must not go unnoticed.
        known_patients(trained)
    return job, requests


def run_sampling(
    trained: TrainedRun, asked: Prompt, options: SamplingOptions, watchdog: Watchdog
) -> str:
    """Return a summary."""
    heartbeat, group = watchdog.heartbeat, Group(watchdog.placement, _JOIN_SECONDS)
    device = choose_device(options.device, group.placement)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    requested = trained.precision(options.precision)
    precision = choose_precision(requested, group.gather(capability_of(device)))
    made = []  # A job cannot travel between ranks, but a failure to make one must.

    @explained()
    def make_job() -> None:
        is_main = group.placement.is_main
        made.append(_make_job(trained, asked, options, device, precision, heartbeat, is_main))

    with ExitStack() as stack:

        @explained()
        def take_folder() -> str:
            lock = stack.enter_context(claim_folder(options.out, "--out", SUBFOLDERS))
            return str(lock.new_board())

        watchdog.attach(None, Path(group.on_main(take_folder)))
        group.together(make_job)
        heartbeat.beat("preflight", "checking the kernels")
        ((job, requests),) = made
        if options.anonymous:
            requests = anonymised(requests, run_folder_of(trained.path), group)
        base = job.pipeline.pipelines[0]  # No later stage runs on the kernels.
        dtypes = base.denoiser.space.dtypes()
        if base.unet.has_kernels:
            dtypes.insert(0, DTYPES[precision])
        switch.settle(device, dtypes, group=group)
        return job.run(requests, group)
