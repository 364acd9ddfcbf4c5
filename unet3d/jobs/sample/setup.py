"""Set a sampling job up under the watchdog, run it, and take it down."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.config.writers import make_writer
from unet3d.data.numbers import parse_number
from unet3d.data.prompts import Prompt
from unet3d.jobs.finished import FinishedRun
from unet3d.jobs.sample.job import SamplingJob
from unet3d.jobs.sample.records import SampleRecords
from unet3d.jobs.sample.requests import SampleRequest, list_requests
from unet3d.models.kernels import switch
from unet3d.runtime.devices import DTYPES, capability_of, choose_device, choose_precision
from unet3d.runtime.errors import InputError, explained
from unet3d.runtime.folders import FolderLock
from unet3d.runtime.group import Group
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
    drop_implausible: bool
    count: int | None
    uncertainty: bool


def _typed(asked: Prompt, reads: Mapping[str, Kind]) -> Prompt:
    """Only the model knows whether the text after --input is a path, a number or a class."""
    inputs = dict(asked.inputs)
    for name in inputs.keys() & reads.keys():
        if reads[name].is_spatial:
            inputs[name] = Path(inputs[name]).expanduser()
        elif reads[name] == Kind.NUMBER:
            inputs[name] = parse_number("--input", name, inputs[name])
    return replace(asked, inputs=inputs)


def run_sampling(
    trained: FinishedRun, asked: Prompt, options: SamplingOptions, watchdog: Watchdog
) -> str:
    """Return a summary."""
    heartbeat, group = watchdog.heartbeat, Group(watchdog.placement, _JOIN_SECONDS)
    device = choose_device(options.device, group.placement)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    precision = choose_precision(options.precision, group.gather(capability_of(device)))
    requests: list[SampleRequest] = []
    jobs = []  # A job cannot travel between ranks, but a failure to make one must.

    @explained()
    def make_job() -> None:
        heartbeat.beat("load", str(trained.path))
        pipeline = trained.pipeline().to(device)
        require_convolutions(device, precision, pipeline.unet, backward=False)
        settings = (options.steps, options.sampler, options.guidance, options.strength)
        conditioner = pipeline.denoiser.conditioner
        vocabulary = conditioner.vocabulary
        if not conditioner.gives_labels:
            if options.drop_implausible:
                raise InputError("--drop-implausible needs a mask or joint model. Leave it out.")
            vocabulary = replace(vocabulary, labels={})
        writer = make_writer(options.format, options.out, vocabulary)
        writer.learnt_from = trained.training_cases
        writer.channels = pipeline.preprocessing.modalities
        job = SamplingJob(
            pipeline,
            pipeline.generation(
                options.seed, *settings, options.autoguidance, bool(asked.extension)
            ),
            SampleRecords(writer),
            trained.screen() if options.withhold_copies else None,
            trained.anatomy_check() if options.drop_implausible else None,
            options.batch_size,
            precision,
            options.overwrite,
            options.uncertainty,
            trained.identity,
            heartbeat,
        )
        typed = _typed(asked, vocabulary.reads)
        requests.extend(list_requests(typed, options.count, options.seed, options.out))
        if options.uncertainty and not (requests[0].files and (options.count or 1) > 1):
            raise InputError(
                "--uncertainty needs inputs, as from --sources, and --count 2 or more."
            )
        if options.uncertainty and pipeline.denoiser.objective.is_regression:
            raise InputError(
                "--uncertainty needs a diffusion model, since a regressor always gives the same "
                "result. Leave it out."
            )
        jobs.append(job)

    with ExitStack() as stack:

        @explained()
        def take_folder() -> str:
            lock = FolderLock(options.out.absolute(), "--out")
            stack.callback(lock.release)
            return str(lock.new_board())

        watchdog.attach(None, Path(group.on_main(take_folder)))
        group.together(make_job)
        heartbeat.beat("preflight", "checking the kernels")
        pipeline = jobs[0].pipeline
        dtypes = [DTYPES[precision]] * pipeline.unet.has_kernels + pipeline.denoiser.space.dtypes()
        switch.settle(device, dtypes, group=group)
        return jobs[0].run(requests, group)
