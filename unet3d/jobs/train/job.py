"""Set a training job up, run it, and take it down."""

import copy
import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs

from unet3d.checks.doctor.convolutions import require_convolutions
from unet3d.checks.planner.plan import Planner
from unet3d.config import build
from unet3d.config.keys import as_keys, without_paths
from unet3d.config.load import to_yaml, with_absolute_paths
from unet3d.config.schema import Config
from unet3d.config.stored import whole_folder
from unet3d.data.cohort.cases import Cohort
from unet3d.data.cohort.stored import split_text
from unet3d.data.stream import loader
from unet3d.data.stream.examples import ExampleStream, plain_batch
from unet3d.diffusion.denoiser import Denoiser
from unet3d.evaluation.privacy.memorisation import MemorisationCheck
from unet3d.evaluation.scans import RealScans
from unet3d.jobs import consistency
from unet3d.jobs.checkpoints import open_checkpoint
from unet3d.jobs.cohort import prepare_cohort
from unet3d.jobs.train import capacity
from unet3d.jobs.train.briefing import briefing, rate_jump
from unet3d.jobs.train.closing import closing_words
from unet3d.jobs.train.fine_tuning import source_copies, start_from_source
from unet3d.jobs.train.folder import RunFolder, open_run_folder
from unet3d.jobs.train.preflight import check_machine, choose_transport
from unet3d.jobs.train.run_files import write_run_file
from unet3d.models.kernels import switch
from unet3d.models.network import require_trainable
from unet3d.pipeline import VolumePipeline
from unet3d.runtime.console import say
from unet3d.runtime.devices import (
    DTYPES,
    capability_of,
    choose_device,
    choose_precision,
    cpu_has_bf16,
    share_threads,
)
from unet3d.runtime.errors import InputError, JobError
from unet3d.runtime.group import Group
from unet3d.runtime.heartbeat import Heartbeat
from unet3d.runtime.memory import GIB, MemoryGuard
from unet3d.runtime.plugins import is_own
from unet3d.runtime.watchdog.client import Watchdog
from unet3d.training import guide
from unet3d.training.checkpoint import load_checkpoint
from unet3d.training.early_stopping import Clock, Ending
from unet3d.training.interruptions import Stopping
from unet3d.training.loop import Intervals, Job, train
from unet3d.training.metrics import MetricsLogger, start_trackers
from unet3d.training.state import TrainState
from unet3d.training.validation import Validator

# Only a backstop: the watchdog acts long before, and can say why.
_COLLECTIVE_TIMEOUT = 1800


def run_training(config: Config, watchdog: Watchdog) -> None:
    placement = watchdog.placement
    consistency.require_one_job(placement)
    group = Group(placement, config.watchdog.join_timeout)
    device = choose_device(config.hardware.device, placement)
    share_threads(config.hardware.threads, placement.local_size)
    consistency.require_same("config or code", group.gather(consistency.identity(config, device)))
    run = open_run_folder(config, group, watchdog)
    try:
        _train_in(run, config, device, group, watchdog)
    except InputError as error:
        if (error.is_on_every_rank or placement.world_size == 1) and group.on_main(run.withdraw):
            watchdog.detach()
        raise


def _train_in(
    run: RunFolder, config: Config, device: torch.device, group: Group, watchdog: Watchdog
) -> None:
    placement, heartbeat = watchdog.placement, watchdog.heartbeat
    resumed_export = None if run.resume_step is None else run.path / "model"
    blueprint = build.blueprint(config, resumed_export=resumed_export)
    heartbeat.beat("load", config.space.autoencoder or "")
    space = blueprint.space  # A faulty autoencoder is refused before the scans are read.
    blueprint = blueprint.with_cohort(prepare_cohort(config, run, group, heartbeat))
    heartbeat.beat("load", config.train.init_from or "")
    model = blueprint.network()
    if not is_own(str(config.model.class_name)):
        require_trainable(model)
        if placement.is_main and blueprint.samples:  # The config's keys beat its own defaults.
            given = (f"{key}={value}" for key, value in blueprint.network_class()[1].items())
            say(f"{type(model).__name__} is given {', '.join(given)}, and no other key of model.")
    if config.train.init_from and run.resume_step is None:
        for line in start_from_source(blueprint, model):
            if placement.is_main:
                say(line)

    heartbeat.beat("preflight")
    check_machine(config, run.path, model.num_parameters(), device, group)
    consistency.require_own_cards(group.gather(consistency.card_of(device)))
    precision = choose_precision(config.hardware.precision, group.gather(capability_of(device)))
    if placement.is_main and (device.type, precision) == ("cpu", "bf16") and not cpu_has_bf16():
        say("Warning: this CPU only emulates bf16. hardware.precision=fp32 is faster here.")
    # Before this process first uses its card, which may allow only one process at a time.
    choose_transport(config, model.num_parameters(), device, group, heartbeat)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    heartbeat.beat("preflight", "checking convolutions")
    group.together(lambda: require_convolutions(device, precision, model))
    heartbeat.beat("preflight", "checking the kernels")
    dtypes = space.dtypes()
    if model.has_kernels:
        dtypes.insert(0, DTYPES[precision])
    kernels = switch.settle(device, dtypes, config.hardware.fused and bool(dtypes), group)
    target = capacity.measure_target(device, group, kernels if config.hardware.fused else None)
    planner = Planner(target, blueprint)
    group.on_main(lambda: capacity.require_fit(config, model.num_parameters(), planner))
    watchdog.memory_advice = lambda: capacity.advice_after_running_out(config, planner)
    accelerator = _start_accelerator(config, group, device)

    blueprint = blueprint.fit(run.path / "fit", device, group, heartbeat)
    heartbeat.beat("load")
    stream = build.stream(blueprint)
    state = build.train_state(blueprint, model, precision, accelerator)
    if config.train.preview_every and isinstance(state.task, Denoiser):
        _require_sampling_inputs(state.task, stream, device)
    if run.resume_step is not None:
        load_checkpoint(run.checkpointer.path(run.resume_step), state)
    elif config.train.init_from:
        state.progress.source_copies = source_copies(Path(config.train.init_from).expanduser())
    if config.hardware.compile:
        heartbeat.allow_compilation()
    with ExitStack() as stack:
        job = _assemble(blueprint, state, stream, run, precision, kernels, group, watchdog, stack)
        watchdog.signals.defer()
        reason = train(job)
    group.on_main(lambda: _calibrate_screen(blueprint, state, run.path, heartbeat))

    heartbeat.beat("exit")
    if dist.is_initialized():
        accelerator.wait_for_everyone()
        dist.destroy_process_group()
    if placement.is_main:
        needs = state.task.conditioner.needs if isinstance(state.task, Denoiser) else ()
        say("\n".join(closing_words(config, run.path, state.progress, reason, needs)))


def _calibrate_screen(
    blueprint: build.Blueprint, state: TrainState, run: Path, heartbeat: Heartbeat
) -> None:
    """Spare sampling the wait. A model of one network has done this while it validated."""
    config, pipeline = blueprint.config, state.export
    is_last_part = whole_folder(config, run) == run and config.train.validate_every
    if is_last_part and isinstance(pipeline, VolumePipeline) and len(pipeline.pipelines) > 1:
        real = RealScans.of(blueprint.cases, pipeline.preprocessing)
        beat = partial(heartbeat.beat, "validate")
        MemorisationCheck.of(real, pipeline.pipelines[0].geometry, run, beat)


def _require_sampling_inputs(
    denoiser: Denoiser, stream: ExampleStream, device: torch.device
) -> None:
    """Refuse now a user's condition that can be trained, and would fail at the first preview."""
    conditioner = denoiser.conditioner
    if not type(conditioner).__module__.startswith("unet3d."):
        example = plain_batch(stream.cases[0], stream.vocabulary, stream.patch).to(device)
        denoiser.conditioning(conditioner.draw_for_sampling(example, [torch.Generator()]))


def _start_accelerator(config: Config, group: Group, device: torch.device) -> Accelerator:
    if group.placement.world_size > 1 or config.hardware.sharding != "none":
        group.start_collectives(
            device, max(_COLLECTIVE_TIMEOUT, 2 * (config.watchdog.timeout or 0))
        )
    # Or DDP is given device_ids=[LOCAL_RANK], which a rank that sees only its own card lacks.
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        # The step applies precision itself, so that fp16 takes one path on CPU and GPU.
        mixed_precision="no",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    if accelerator.num_processes != group.placement.world_size:
        raise JobError(
            f"accelerate sees {accelerator.num_processes} processes, but WORLD_SIZE is "
            f"{group.placement.world_size}. Check `accelerate env`."
        )
    return accelerator


def _record_start(config: Config, cohort: Cohort, run: RunFolder, state: TrainState) -> None:
    write_run_file(run.path / "config.yaml", to_yaml(with_absolute_paths(config)))
    if run.resume_step is None:
        write_run_file(run.path / "split.json", split_text(cohort))
    else:
        say(f"Resuming from step {run.resume_step}.")
        _export_again(run, state)


def _export_again(run: RunFolder, state: TrainState) -> None:
    """A kill may have fallen between checkpoint and export, and sampling's keys may be new."""
    if state.progress.exports_this_step:
        run.checkpointer.export(state)
    elif isinstance(state.export, VolumePipeline):
        with suppress(InputError):  # Without the best checkpoint, the model that is there stands.
            open_checkpoint(run.path, "best").load_into(best := copy.copy(state.export))
            run.checkpointer.write_model(best)


def _assemble(
    blueprint: build.Blueprint,
    state: TrainState,
    stream: ExampleStream,
    run: RunFolder,
    precision: str,
    kernels: bool,
    group: Group,
    watchdog: Watchdog,
    stack: ExitStack,
) -> Job:
    config, cohort = blueprint.config, blueprint.cases
    placement, heartbeat, settings = group.placement, watchdog.heartbeat, config.train
    progress, model, device = state.progress, state.ema, state.parallel.device
    rate = build.learning_rate(settings, progress, len(cohort.training), placement.world_size)
    if config.keeps_guide:
        guide.recover(state, run.checkpointer, rate.total_steps, group)
    workers, notice = loader.choose_workers(
        config.hardware.workers,
        device.type == "cuda",
        build.worker_limits(config, stream, placement.local_size),
    )
    if notice and placement.local_rank == 0:
        say(notice)

    logger = None
    if placement.is_main:
        say("\n".join([f"Run folder: {run.path}", *briefing(config, cohort, rate.total_steps)]))
        say(
            f"Model: {model.num_parameters() / 1e6:.2f} M parameters; {placement.world_size} x "
            f"{device.type} in {precision}{' on the Triton kernels' if kernels else ''}, "
            f"with {workers} data workers each"
        )
        _record_start(config, cohort, run, state)
        for line in rate_jump(run.path, progress.step, rate):
            say(line)
        trackers = start_trackers(
            run.path, progress.step, config.run.wandb_project, without_paths(as_keys(config))
        )
        logger = stack.enter_context(
            closing(MetricsLogger(run.path, state, rate.total_steps, trackers))
        )

    batches = loader.batches(
        stream,
        progress.position,
        settings.batch_size,
        placement,
        workers,
        device.type == "cuda",
        heartbeat,
    )
    scorecard = build.scorecard(blueprint, run.path if placement.is_main else None)
    clock = Clock(settings.minutes and 60 * settings.minutes, progress.seconds)
    validator = Validator(
        state,
        cohort.examples(cohort.validation)[: settings.validation_cases],
        stream,
        config.seed,
        precision,
        settings.preview_count,
        settings.preview_steps,
        scorecard,
        blueprint.error_meter(state.task),
        group,
        heartbeat,
    )
    reserve = config.watchdog.memory_reserve_gib
    # A save copies one model's worth to the host, and the rest keeps the machine answering.
    memory_guard = MemoryGuard(
        GIB / 2 + 8 * model.num_parameters() if reserve is None else reserve * GIB
    )
    return Job(
        state=state,
        stream=stream,
        batches=stack.enter_context(closing(batches)),
        settings=build.step_settings(config, rate, precision, placement, heartbeat),
        validator=validator,
        checkpointer=run.checkpointer,
        logger=logger,
        stopping=Stopping(
            run.path,
            whole_folder(config, run.path),
            settings.max_skipped_steps,
            watchdog.signals.received,
            memory_guard,
            clock.is_up,
            watchdog.note_stopping,
        ),
        ending=Ending(settings.stop_early, clock),
        intervals=Intervals(
            rate.total_steps,
            settings.checkpoint_every,
            settings.validate_every,
            settings.preview_every,
            config.keeps_guide,
        ),
        group=group,
        heartbeat=heartbeat,
    )
